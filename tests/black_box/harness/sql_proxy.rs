//! A proxy in front of a database server, which delays chosen statements or loses their replies.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::CancellationToken;
use url::Url;

/// What the proxy does to a matching statement.
#[derive(Clone, Copy, PartialEq)]
pub enum InjectedFault {
    /// The statement reaches the server on `release`, even if its sender has disconnected.
    Delay,
    /// The server runs the statement, and the connection closes on `release` with no reply.
    LoseReply,
}

/// Forwards plaintext connections to a database server, with at most one fault rule.
pub struct SqlProxy {
    /// The database's URL through the proxy.
    pub url: String,
    rule: Arc<Mutex<Option<FaultRule>>>,
}

/// Applies `fault` to every client message that contains `pattern`.
struct FaultRule {
    pattern: &'static str,
    fault: InjectedFault,
    match_count: usize,
    released: CancellationToken,
}

impl SqlProxy {
    /// Starts a proxy on a free port in front of `database_url`.
    pub async fn start(database_url: &str) -> Self {
        let mut url = Url::parse(database_url).unwrap();
        let server = format!("{}:{}", url.host_str().unwrap(), url.port().unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        url.set_query(Some(if url.scheme() == "mysql" {
            "ssl-mode=disabled"
        } else {
            "sslmode=disable"
        }));
        let proxy = Self { url: url.into(), rule: Arc::default() };
        let rule = proxy.rule.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(forward_connection(client, server.clone(), rule.clone()));
            }
        });
        proxy
    }

    /// Applies `fault` to every client message that contains `pattern`, until `release`.
    pub fn inject_fault(&self, pattern: &'static str, fault: InjectedFault) {
        *self.rule.lock() =
            Some(FaultRule { pattern, fault, match_count: 0, released: CancellationToken::new() });
    }

    /// Waits until the fault rule has matched at least `count` messages.
    pub async fn wait_for_matches(&self, count: usize) {
        let is_reached = async || self.rule.lock().as_ref().unwrap().match_count >= count;
        super::wait_until("the statement is sent", is_reached).await;
    }

    /// Removes the fault rule, and unblocks the connections that it matched.
    pub fn release(&self) {
        self.rule.lock().take().unwrap().released.cancel();
    }
}

/// Copies data between `client` and the address `server`, applying `rule` to client messages.
async fn forward_connection(
    mut client: TcpStream,
    server: String,
    rule: Arc<Mutex<Option<FaultRule>>>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let mut client_buffer = vec![0; 1 << 16];
    let mut server_buffer = vec![0; 1 << 16];
    loop {
        let message = tokio::select! {
            read = client.read(&mut client_buffer) => &client_buffer[..read?],
            read = server.read(&mut server_buffer) => match read? {
                0 => return Ok(()),
                length => {
                    client.write_all(&server_buffer[..length]).await?;
                    continue;
                }
            },
        };
        let text = String::from_utf8_lossy(message);
        let matched_fault =
            rule.lock().as_mut().filter(|rule| text.contains(rule.pattern)).map(|rule| {
                rule.match_count += 1;
                (rule.fault, rule.released.clone())
            });
        match matched_fault {
            None if message.is_empty() => return Ok(()),
            None => server.write_all(message).await?,
            Some((InjectedFault::Delay, released)) => {
                released.cancelled().await;
                server.write_all(message).await?;
            }
            Some((InjectedFault::LoseReply, released)) => {
                server.write_all(message).await?;
                _ = server.read(&mut server_buffer).await?;
                released.cancelled().await;
                return Ok(());
            }
        }
    }
}
