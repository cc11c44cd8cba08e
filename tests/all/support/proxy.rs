//! Stands in front of the test's MinIO, and makes some of its requests go wrong.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::bucket::setting;

/// What clients are to take for a timeout.
pub const TIMEOUT: &str = "500ms";

pub struct Proxy {
    pub url: String,
    /// While it is set, every request fails.
    pub is_down: AtomicBool,
    /// How many requests have been refused, held back, and carried out without an answer.
    pub faults: [AtomicUsize; 3],
    dice: Mutex<StdRng>,
}

impl Proxy {
    /// One request in `rarity` meets each fault.
    pub fn start(seed: u64, rarity: usize) -> Arc<Proxy> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, dice) =
            (format!("http://{}", listener.local_addr().unwrap()), Mutex::new(StdRng::seed_from_u64(seed)));
        let proxy = Arc::new(Proxy { url, is_down: false.into(), faults: Default::default(), dice });
        let shared = proxy.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let proxy = shared.clone();
                std::thread::spawn(move || proxy.relay(client, rarity));
            }
        });
        proxy
    }

    fn relay(&self, mut client: TcpStream, rarity: usize) -> std::io::Result<()> {
        let mut server = TcpStream::connect(setting("AWS_ENDPOINT_URL").replace("http://", ""))?;
        [&client, &server].into_iter().try_for_each(|stream| stream.set_nodelay(true))?;
        let is_mute = Arc::new(AtomicBool::new(false));
        let (mut from, mut to, muted) = (server.try_clone()?, client.try_clone()?, is_mute.clone());
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = from.read(&mut buffer)
                && (muted.load(Ordering::SeqCst) || to.write_all(&buffer[..count]).is_ok())
            {}
            to.shutdown(Shutdown::Both)
        });
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = client.read(&mut buffer) {
            if ["GET /", "PUT /", "HEAD /", "POST /", "DELETE /"]
                .iter()
                .any(|start| buffer.starts_with(start.as_bytes()))
            {
                let fault = if self.is_down.load(Ordering::SeqCst) {
                    0
                } else {
                    self.dice.lock().unwrap().random_range(0..rarity)
                };
                self.faults.get(fault).map(|count| count.fetch_add(1, Ordering::Relaxed));
                match fault {
                    0 => {
                        client.write_all(
                            b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
                        )?;
                        break;
                    }
                    // The request reaches the store after its client has given up.
                    1 => std::thread::sleep(Duration::from_millis(800)),
                    2 => is_mute.store(true, Ordering::SeqCst),
                    _ => {}
                }
            }
            server.write_all(&buffer[..count])?;
        }
        std::thread::sleep(Duration::from_millis(100));
        server.shutdown(Shutdown::Both)
    }
}
