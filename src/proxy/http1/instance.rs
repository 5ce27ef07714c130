//! Reads an instance's HTTP/1 replies.

use tokio::io::AsyncRead;

use super::body::BodyReader;
use crate::proxy::{
    headers::Framing,
    reply::Head,
    sides::{NoReply, Replies},
    stream::NoHead,
};

impl<R: AsyncRead + Unpin> Replies for BodyReader<'_, R> {
    async fn head(&mut self) -> Result<Head, NoReply> {
        match self.reader.head().await {
            Ok(head) => Ok(Head::Text(head)),
            Err(NoHead::Closed) if self.reader.buffer.is_empty() => Err(NoReply::Closed),
            Err(_) => Err(NoReply::Invalid),
        }
    }

    fn expect(&mut self, framing: Framing) {
        BodyReader::expect(self, framing);
    }
}
