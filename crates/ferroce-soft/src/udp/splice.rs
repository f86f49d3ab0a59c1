//! Passes pages of ours to a socket by reference, through a pipe.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;

use memmap2::{Advice, MmapMut, UncheckedAdvice};
use nix::fcntl::{OFlag, SpliceFFlags, splice, vmsplice};
use socket2::Socket;

use crate::fork::Guarded;

/// Enough for a window of batches, and for the READs that a responder remembers.
pub(super) const BUFFERS: usize = 24;
/// Holds any batch, and is what a pipe holds.
const BUFFER_BYTES: usize = 64 << 10;

pub(super) struct Splicer {
    buffers: MmapMut,
    reader: Guarded<OwnedFd>,
    writer: Guarded<OwnedFd>,
}

impl Splicer {
    pub(super) fn new() -> io::Result<Self> {
        let buffers = MmapMut::map_anon(BUFFERS * BUFFER_BYTES)?;
        // A fork would make the next store to each page copy it.
        buffers.advise(Advice::DontFork)?;
        let [reader, writer] =
            Guarded::several(|| Ok(nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?.into()))?;
        Ok(Self { buffers, reader, writer })
    }

    /// Gives a buffer fresh pages. Packets that are still on their way keep the old ones.
    pub(super) fn renew(&mut self, buffer: usize) -> io::Result<()> {
        // SAFETY: this zeroes the range, to which nothing refers while we are borrowed mutably.
        unsafe { self.buffers.unchecked_advise_range(UncheckedAdvice::DontNeed, buffer * BUFFER_BYTES, BUFFER_BYTES) }
    }

    /// Ends the datagram that has been begun on `socket` with `bytes`, by way of a buffer. An error leaves it unusable.
    pub(super) fn send(&mut self, socket: &Socket, buffer: usize, bytes: &[u8]) -> io::Result<()> {
        let pages = &mut self.buffers[buffer * BUFFER_BYTES..][..bytes.len()];
        // The receiver's core has read these lines last, and taking each back from it is what makes a plain copy slow.
        ferroce_dma::copy_past_cache(pages, bytes);
        let whole = |moved| if moved == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) };
        whole(vmsplice(&*self.writer, &[IoSlice::new(pages)], SpliceFFlags::SPLICE_F_NONBLOCK)?)?;
        whole(splice(&*self.reader, None, socket, None, bytes.len(), SpliceFFlags::SPLICE_F_NONBLOCK)?)
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;
    use crate::udp::sys::{self, Outgoing};

    #[test]
    fn packets_on_their_way_keep_their_bytes_when_a_buffer_is_renewed() {
        let (sender, receiver) = (UdpSocket::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let (sender, to, mut splicer) = (Socket::from(sender), receiver.local_addr().unwrap(), Splicer::new().unwrap());
        let batches = [[1; 9000], [2; 9000]];
        for bytes in &batches {
            sys::send_head(&sender, &Outgoing::bare((to.ip(), to.port()), bytes, Some(3000))).unwrap();
            splicer.send(&sender, 1, bytes).unwrap();
            splicer.renew(1).unwrap();
        }
        for expected in batches.as_flattened().chunks(3000) {
            let packet = &mut [0; 9000];
            let len = receiver.recv(packet).unwrap();
            assert_eq!(&packet[..len], expected);
        }
    }
}
