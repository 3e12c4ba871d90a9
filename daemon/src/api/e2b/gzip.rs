//! Decompresses a request's body a little at a time, however much it grows.

use std::io::{self, Write};

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

/// Ends with an error if the input is damaged or cut short.
pub fn unzipped(
    body: BoxStream<'static, io::Result<Bytes>>,
) -> BoxStream<'static, io::Result<Bytes>> {
    let start = Some((body, Bytes::new(), MultiGzDecoder::new(Vec::new())));
    let pieces = stream::try_unfold(start, async |state| {
        let Some((mut body, mut unread, mut decoder)) = state else { return Ok(None) };
        while unread.is_empty() {
            match body.try_next().await? {
                Some(chunk) => unread = chunk,
                None => return Ok(Some((decoder.finish()?.into(), None))),
            }
        }
        // One write gives at most the decoder's buffer of 32 KiB, once it has taken any input.
        match decoder.write(&unread[..unread.len().min(4096)])? {
            0 => return Err(io::Error::from(io::ErrorKind::InvalidData)),
            count => unread.advance(count),
        }
        let piece = Bytes::from(std::mem::take(decoder.get_mut()));
        Ok(Some((piece, Some((body, unread, decoder)))))
    });
    pieces.try_filter(|piece: &Bytes| std::future::ready(!piece.is_empty())).boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn pieces_are_small_and_a_cut_shows() {
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packer.write_all(&vec![0; 16 << 20]).unwrap();
        let packed = Bytes::from(packer.finish().unwrap());
        let read = |bytes| unzipped(stream::iter([Ok(bytes)]).boxed()).try_collect::<Vec<_>>();
        let pieces = read(packed.clone()).await.unwrap();
        assert_eq!(pieces.iter().map(Bytes::len).sum::<usize>(), 16 << 20);
        assert!(pieces.iter().all(|piece| piece.len() <= 1 << 20));
        assert!(read(packed.slice(..packed.len() - 20)).await.is_err());
    }
}
