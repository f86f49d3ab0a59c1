//! The memory that a protection domain makes.

use crate::{Access, Buf, Exposed, Frozen, MemoryBuilder, MwType, Pd, Pool, Refused, Result, Window};

impl Pd {
    /// Registers `len` zeroed bytes for local use. Registration is slow: reuse buffers, or take them from a [`Pool`].
    pub fn alloc(&self, len: usize) -> Result<Buf> {
        self.memory().alloc(len)
    }

    /// Registers a copy of `data` for local use.
    pub fn alloc_from(&self, data: &[u8]) -> Result<Buf> {
        let mut buf = self.alloc(data.len())?;
        buf.copy_from_slice(data);
        Ok(buf)
    }

    /// Registers memory of the program's own for local use, without a copy: a `Vec<u8>`, a `BytesMut`, an `MmapMut`.
    /// [`Buf::into_inner`] gives it back, and so does an error.
    ///
    /// ```
    /// let builder = ferroce::Device::builder().device("soft");
    /// let first = builder.clone().free_port().open()?.alloc_pd()?;
    /// let second = builder.free_port().open()?.alloc_pd()?;
    ///
    /// let mut buf = first.register(b"hello".to_vec())?;
    /// buf.register_in(&second)?; // QPs of either device can now use it
    /// buf[0] = b'j';
    /// assert_eq!(buf.into_inner::<Vec<u8>>()?, b"jello");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "ibv_reg_mr")]
    pub fn register<T: AsMut<[u8]> + Send + 'static>(&self, memory: T) -> Result<Buf, Refused<T>> {
        self.memory().register(memory)
    }

    /// As [`register`](Self::register), for memory that can only be read and sent: a `Bytes`, an `Arc<[u8]>`, an
    /// `Mmap`.
    pub fn register_shared<T: AsRef<[u8]> + Send + 'static>(&self, memory: T) -> Result<Frozen, Refused<T>> {
        self.memory().register_shared(memory)
    }

    /// As [`register`](Self::register), for peers to reach as `access` allows. [`Exposed::into_inner`] gives it back.
    pub fn expose_owned<T>(&self, memory: T, access: Access) -> Result<Exposed, Refused<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        self.memory().expose_owned(memory, access)
    }

    /// As [`register_shared`](Self::register_shared), for peers to READ.
    pub fn expose_shared<T: AsRef<[u8]> + Send + 'static>(&self, memory: T) -> Result<Exposed, Refused<T>> {
        self.memory().expose_shared(memory)
    }

    /// Registers `count` buffers of `len` bytes, all in one region.
    pub fn pool(&self, count: usize, len: usize) -> Result<Pool> {
        self.memory().pool(count, len)
    }

    /// Registers `len` zeroed bytes that peers may reach as `access` allows.
    #[doc(alias = "ibv_reg_mr")]
    pub fn expose(&self, len: usize, access: Access) -> Result<Exposed> {
        self.memory().expose(len, access)
    }

    /// Registers memory with options, or of another kind: huge pages, a file, a dma-buf, memory of your own.
    pub fn memory(&self) -> MemoryBuilder<'_> {
        MemoryBuilder::new(self)
    }

    /// Makes an unbound memory window.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn window(&self, mw_type: MwType) -> Result<Window> {
        Window::new(self, mw_type)
    }
}
