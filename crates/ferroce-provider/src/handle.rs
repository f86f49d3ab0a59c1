//! Opaque names for a provider's objects.

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        ///
        /// The value means something only to the provider that issued it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(pub usize);
    )*};
}
pub(crate) use handles;

handles! {
    /// A protection domain.
    PdHandle,
    /// A memory region.
    MrHandle,
    /// A memory window.
    MwHandle,
    /// A completion channel.
    ChannelHandle,
    /// A completion queue.
    CqHandle,
    /// A queue pair.
    QpHandle,
    /// A shared receive queue.
    SrqHandle,
    /// An address handle.
    AhHandle,
}
