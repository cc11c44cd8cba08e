//! The connections between the processes of a cluster, and what they say to one another beside the dataflow.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};

use super::Team;

/// A peer whose machine has not answered for this long is lost.
const SILENCE: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
pub(super) const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const GREETING_BYTES: usize = 4096;
const MESSAGE_BYTES: u64 = 64 << 20;
/// Each of timely's messages starts with a header, of which these bytes are the length of the rest.
const HEADER_BYTES: usize = 48;
const LENGTH: Range<usize> = 32..40;

/// What all processes must agree on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Terms {
    pub version: String,
    pub command: String,
    pub rules: String,
    pub processes: usize,
    pub workers: usize,
}

/// Opens a connection. Every release must be able to read it.
#[derive(Serialize, Deserialize)]
pub(super) enum Greeting {
    /// To the first process.
    Join { process: usize, terms: Terms },
    /// For the dataflow.
    Link { process: usize, session: String },
}

/// What the first process has decided.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Briefing {
    pub(super) session: String,
    /// What the generation keeps of its pipeline file, and a digest of its plan.
    pub rules: String,
    pub digest: String,
    pub serves: bool,
    pub saves: bool,
    pub rate: Option<u64>,
    /// The generation, and the number and token of the writer of its checkpoints.
    pub writer: Option<(String, u64, String)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Begin(Briefing),
    /// A process has been told to stop.
    Stop,
    Failed(String),
    /// A process's part of the dataflow has ended, and it has sent this many bytes.
    Sent(u64),
    /// With whether another run follows.
    Done(bool),
}

pub(super) fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat())
}

pub(super) fn messages(stream: TcpStream) -> impl Iterator<Item = io::Result<Message>> {
    let mut reader = BufReader::new(stream);
    std::iter::repeat_with(move || {
        let mut line = Vec::new();
        match reader.by_ref().take(MESSAGE_BYTES).read_until(b'\n', &mut line)? {
            0 => Err(io::Error::other("it has closed the connection")),
            _ => Ok(serde_json::from_slice(&line)?),
        }
    })
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    let (socket, second) = (SockRef::from(stream), Duration::from_secs(1));
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(second).with_interval(second).with_retries(SILENCE.as_secs() as u32),
    )?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(SILENCE))?;
    stream.set_nonblocking(false).and_then(|()| stream.set_nodelay(true))
}

pub(super) fn call(host: &str, greeting: &Greeting) -> io::Result<TcpStream> {
    let mut attempts = host.to_socket_addrs()?.map(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    let first = attempts.next().ok_or(io::ErrorKind::NotFound)?;
    let stream = first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))?;
    tune(&stream).and_then(|()| send(&stream, greeting)).map(|()| stream)
}

/// Reads not a byte past the greeting.
pub(super) fn greeting(mut stream: &TcpStream) -> io::Result<Greeting> {
    tune(stream).and_then(|()| stream.set_read_timeout(Some(GREETING_TIMEOUT)))?;
    let (mut line, mut byte) = (Vec::new(), [0]);
    while byte != *b"\n" && line.len() < GREETING_BYTES {
        stream.read_exact(&mut byte)?;
        line.extend(byte);
    }
    stream.set_read_timeout(None)?;
    Ok(serde_json::from_slice(&line)?)
}

/// A connection of the dataflow. It reports no error to timely, which would panic: it gives up the process instead.
pub(super) struct Link {
    pub stream: TcpStream,
    pub peer: usize,
    pub team: Arc<Team>,
    pub frames: Frames,
}

/// Follows timely's messages, to tell a stream that has ended from one that was cut off.
#[derive(Default)]
pub(super) struct Frames {
    header: Vec<u8>,
    /// What has yet to come of the present message's body.
    left: usize,
    /// Whether the empty message has come with which timely ends a stream.
    has_ended: bool,
}

impl Frames {
    fn pass(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let wanted = if self.left > 0 { self.left } else { HEADER_BYTES - self.header.len() };
            let own = bytes.split_off(..wanted.min(bytes.len())).expect("it is no longer than they are");
            match self.left {
                0 => self.header.extend(own),
                _ => self.left -= own.len(),
            }
            if self.header.len() == HEADER_BYTES {
                self.left = self.header[LENGTH].iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
                self.has_ended = self.left == 0;
                self.header.clear();
            }
        }
    }
}

impl Link {
    fn insist<T>(&self, mut work: impl FnMut(&TcpStream) -> io::Result<T>) -> T {
        loop {
            match work(&self.stream) {
                Ok(value) => return value,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => self.team.lose(self.peer, &error),
            }
        }
    }
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Timely holds the last messages back until this read returns.
        if self.frames.has_ended {
            return Ok(0);
        }
        let count = self.insist(|mut stream| stream.read(buffer));
        if count == 0 {
            self.team.lose(self.peer, &"it has closed the connection");
        }
        self.frames.pass(&buffer[..count]);
        Ok(count)
    }
}

impl Write for Link {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.insist(|mut stream| stream.write(bytes));
        self.team.sent.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl timely::communication::allocator::zero_copy::stream::Stream for Link {
    fn try_clone(&self) -> io::Result<Link> {
        Ok(Link {
            stream: self.stream.try_clone()?,
            peer: self.peer,
            team: self.team.clone(),
            frames: Frames::default(),
        })
    }

    fn set_nonblocking(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.insist(|stream| stream.shutdown(how));
        Ok(())
    }
}
