//! The least HTTP/1.1 that a load needs. It shares the machine with the service that it measures.

use std::io::{Error, ErrorKind, Write};
use std::ops::Range;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const REDIRECTS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(30);

/// One request at a time, over one connection to each host.
pub(crate) struct Client {
    /// Whole lines.
    headers: String,
    connections: Vec<(String, TcpStream)>,
    buffer: Vec<u8>,
}

struct Answer {
    status: u16,
    body: Range<usize>,
    location: Option<String>,
    closes: bool,
}

/// `None` until all of it is there.
fn parse(bytes: &[u8]) -> Result<Option<Answer>, httparse::Error> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(start) = response.parse(bytes)? else { return Ok(None) };
    let header =
        |name| std::str::from_utf8(response.headers.iter().find(|own| own.name.eq_ignore_ascii_case(name))?.value).ok();
    let length: u32 =
        header("content-length").and_then(|length| length.parse().ok()).ok_or(httparse::Error::HeaderValue)?;
    let (status, end) = (response.code.unwrap_or(0), start + length as usize);
    let (location, closes) =
        (header("location").filter(|_| status == 307).map(str::to_string), header("connection") == Some("close"));
    Ok((bytes.len() >= end).then_some(Answer { status, body: start..end, location, closes }))
}

impl Client {
    pub fn new(token: Option<&str>) -> Client {
        let headers = token.map(|token| format!("authorization: Bearer {token}\r\n")).unwrap_or_default();
        Client { headers, connections: Vec::new(), buffer: Vec::new() }
    }

    async fn exchange(&mut self, host: &str, path: &str, body: Option<&str>) -> std::io::Result<Answer> {
        let known = self.connections.iter().position(|own| own.0 == host).map(|own| self.connections.swap_remove(own));
        let (host, mut stream) = match known {
            Some(known) => known,
            None => (host.into(), TcpStream::connect(host).await.and_then(|own| own.set_nodelay(true).map(|()| own))?),
        };
        self.buffer.clear();
        let (method, headers) = (if body.is_some() { "POST" } else { "GET" }, &self.headers);
        write!(self.buffer, "{method} {path} HTTP/1.1\r\nhost: {host}\r\n{headers}")?;
        match body {
            Some(body) => {
                write!(self.buffer, "content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}", body.len())?
            }
            None => self.buffer.extend(b"\r\n"),
        }
        stream.write_all(&self.buffer).await?;
        self.buffer.clear();
        loop {
            self.buffer.reserve(2048);
            if stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            if let Some(answer) = parse(&self.buffer).map_err(Error::other)? {
                self.connections.extend((!answer.closes).then_some((host, stream)));
                return Ok(answer);
            }
        }
    }

    /// A POST if there is a body. Gives the answer's status and body.
    pub async fn send(&mut self, host: &str, path: &str, body: Option<&str>) -> std::io::Result<(u16, &[u8])> {
        let work = async {
            let mut answer = self.exchange(host, path, body).await?;
            for _ in 0..REDIRECTS {
                let Some(url) = answer.location.take() else { break };
                let rest = url.strip_prefix("http://").ok_or(ErrorKind::Unsupported)?;
                let (host, path) = rest.split_at(rest.find('/').ok_or(ErrorKind::InvalidData)?);
                answer = self.exchange(host, path, body).await?;
            }
            Ok::<_, Error>(answer)
        };
        let answer = tokio::time::timeout(TIMEOUT, work).await??;
        Ok((answer.status, &self.buffer[answer.body]))
    }
}
