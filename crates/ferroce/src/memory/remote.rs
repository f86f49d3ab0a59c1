//! A peer's memory.

use std::ops::RangeBounds;

use crate::descriptor::Format;
use crate::{Error, Result};

const FORMAT: Format<{ RemoteRegion::LEN }> = Format { name: "a remote region", tag: *b"FRM", version: 1 };

/// The address, length and key of memory that a peer exposes. It is plain data; the peer's device checks each use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias("rkey", "remote_addr"))]
pub struct RemoteRegion {
    /// The first byte, as the peer's region counts.
    pub addr: u64,
    /// The length in bytes.
    pub len: usize,
    /// The key.
    pub rkey: u32,
}

impl RemoteRegion {
    /// The length of [`to_bytes`](Self::to_bytes).
    ///
    /// ```
    /// use ferroce::RemoteRegion;
    ///
    /// let regions = [RemoteRegion::new(0x1000, 64, 0x2a), RemoteRegion::new(0x8000, 64, 0x2b)];
    /// let message = regions.map(|region| region.to_bytes()).concat();
    /// assert_eq!(RemoteRegion::from_bytes(&message[RemoteRegion::LEN..]).unwrap(), regions[1]);
    /// ```
    pub const LEN: usize = 24;

    /// A region as some other program described it.
    ///
    /// ```
    /// use ferroce::RemoteRegion;
    ///
    /// let remote = RemoteRegion::new(0x1000, 4096, 0x2a);
    /// assert_eq!((remote.addr, remote.len, remote.rkey), (0x1000, 4096, 0x2a));
    /// ```
    #[inline]
    pub const fn new(addr: u64, len: usize, rkey: u32) -> Self {
        Self { addr, len, rkey }
    }

    /// Part of it.
    ///
    /// ```
    /// use ferroce::RemoteRegion;
    ///
    /// let remote = RemoteRegion::new(0x1000, 4096, 0x2a);
    /// assert_eq!(remote.slice(8..16)?, RemoteRegion::new(0x1008, 8, 0x2a));
    /// assert!(remote.slice(..4097).is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = super::within(range, self.len)?;
        Ok(Self::new(self.addr.wrapping_add(range.start as u64), range.len(), self.rkey))
    }

    /// A versioned form that any release of ferroce on any architecture reads.
    ///
    /// ```
    /// use ferroce::RemoteRegion;
    ///
    /// let remote = RemoteRegion::new(0x1000, 4096, 0x2a);
    /// let bytes: [u8; RemoteRegion::LEN] = remote.to_bytes();
    /// assert_eq!(RemoteRegion::from_bytes(&bytes)?, remote);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        FORMAT.emit(&[&self.rkey.to_be_bytes(), &self.addr.to_be_bytes(), &(self.len as u64).to_be_bytes()])
    }

    /// Reads the result of [`to_bytes`](Self::to_bytes) from the front of `bytes`.
    ///
    /// ```
    /// use ferroce::RemoteRegion;
    ///
    /// let mut private_data = RemoteRegion::new(0x1000, 4096, 0x2a).to_bytes().to_vec();
    /// private_data.resize(196, 0); // as it arrives
    /// assert_eq!(RemoteRegion::from_bytes(&private_data)?.len, 4096);
    /// assert!(RemoteRegion::from_bytes(b"something else").is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut fields = FORMAT.parse(bytes)?;
        let (rkey, addr) = (u32::from_be_bytes(fields.take()), u64::from_be_bytes(fields.take()));
        let len = usize::try_from(u64::from_be_bytes(fields.take()))
            .map_err(|_| Error::invalid("the remote region is longer than this machine can count"))?;
        Ok(Self { addr, len, rkey })
    }
}
