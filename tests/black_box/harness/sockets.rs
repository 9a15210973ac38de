//! Raw connections to a server, for clients that stop sending or reading.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpSocket, TcpStream},
};

use super::ApiClient;

/// Connects with a small receive buffer and sends `initial_text`, unless `server` closes first.
/// Also raises this process's descriptor limit to its maximum.
pub async fn connect_and_send(server: &ApiClient, initial_text: &str) -> TcpStream {
    let file_limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: file_limit.maximum, ..file_limit }).unwrap();
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut stream = socket.connect(server.address().parse().unwrap()).await.unwrap();
    let _ = stream.write_all(initial_text.as_bytes()).await;
    stream
}

/// The first lines of an HTTP/1.1 request, such as `GET /v1/events`, without the final blank line.
pub fn format_head(method_and_path: &str, token: &str) -> String {
    format!("{method_and_path} HTTP/1.1\r\nauthorization: Bearer {token}\r\n")
}

/// Waits for the status code of the reply on `stream`, without consuming it.
pub async fn peek_status(stream: &TcpStream) -> u16 {
    let mut start = [0; 12];
    stream.peek(&mut start).await.expect("a reply");
    str::from_utf8(&start[9..]).unwrap().parse().expect("a status line")
}
