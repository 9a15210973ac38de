//! A TCP proxy between one node and its database, which a test can partition or redirect.

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
};
use url::Url;

/// Forwards loopback connections to a database server.
pub struct TcpProxy {
    /// The database's URL through the proxy.
    pub url: String,
    /// The port to forward to, or `None` during a partition.
    port: watch::Sender<Option<u16>>,
}

impl TcpProxy {
    /// Starts a proxy on a free port in front of `database_url`.
    pub async fn start(database_url: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut url = Url::parse(database_url).unwrap();
        let (port, target_port) = watch::channel(url.port());
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(forward_connection(client, target_port.clone()));
            }
        });
        Self { url: url.into(), port }
    }

    /// Simulates packet loss: both ends of each connection stay open and receive nothing more.
    pub fn partition(&self) {
        self.port.send_replace(None);
    }

    /// Forwards new connections to the port of `database_url`. Existing connections stall.
    pub fn redirect_to(&self, database_url: &str) {
        self.port.send_replace(Url::parse(database_url).unwrap().port());
    }
}

/// Copies data between `client` and `target_port` until that changes, then stalls the connection.
async fn forward_connection(
    mut client: TcpStream,
    mut target_port: watch::Receiver<Option<u16>>,
) -> anyhow::Result<()> {
    let port = target_port.wait_for(Option::is_some).await?.unwrap();
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    tokio::select! {
        _ = copy_bidirectional(&mut client, &mut server) => {}
        _ = target_port.changed() => while target_port.changed().await.is_ok() {},
    }
    Ok(())
}
