//! Memory of the program's own, held for as long as it is registered.

use std::any::{Any, TypeId};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;

/// The value until it is given back, and a byte to register in place of memory that is empty.
type Held<T> = (Option<T>, u8);

/// A value whose bytes are borrowed, once, until it is taken or dropped. It is neither moved nor touched meanwhile.
pub(super) struct Owner {
    // Not a `Box`, whose moves would claim sole access to bytes that lie within the value.
    held: NonNull<dyn Any + Send>,
    type_id: TypeId,
    pub(super) base: *mut u8,
    pub(super) len: usize,
    pub(super) writable: bool,
}

// SAFETY: the value is `Send`, and so is a borrow of its bytes.
unsafe impl Send for Owner {}
// SAFETY: `&Owner` does not reach the value.
unsafe impl Sync for Owner {}
impl UnwindSafe for Owner {}
impl RefUnwindSafe for Owner {}

impl Owner {
    pub(super) fn exclusive<T: AsMut<[u8]> + Send + 'static>(value: T) -> Self {
        Self::new(value, true, |value| std::ptr::from_mut(value.as_mut()))
    }

    pub(super) fn shared<T: AsRef<[u8]> + Send + 'static>(value: T) -> Self {
        Self::new(value, false, |value| std::ptr::from_ref(T::as_ref(value)).cast_mut())
    }

    fn new<T: Send + 'static>(value: T, writable: bool, borrow: fn(&mut T) -> *mut [u8]) -> Self {
        let mut held = NonNull::from(Box::leak(Box::<Held<T>>::new((None, 0))));
        // SAFETY: the allocation is new, and ours.
        let (slot, spare) = unsafe { held.as_mut() };
        let bytes = borrow(slot.insert(value));
        let base = if bytes.is_empty() { spare } else { bytes.cast() };
        Self { held, type_id: TypeId::of::<T>(), base, len: bytes.len(), writable }
    }

    pub(super) fn is<T: 'static>(&self) -> bool {
        self.type_id == TypeId::of::<T>()
    }

    /// Gives the value back, if it is a `T`.
    ///
    /// # Safety
    ///
    /// Nothing uses the bytes from now on.
    pub(super) unsafe fn take<T: 'static>(&mut self) -> Option<T> {
        // SAFETY: the allocation is ours, and the borrow of its bytes has ended.
        unsafe { self.held.as_mut() }.downcast_mut::<Held<T>>()?.0.take()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: it came from a `Box`, and the region has let go of the bytes.
        drop(unsafe { Box::from_raw(self.held.as_ptr()) });
    }
}
