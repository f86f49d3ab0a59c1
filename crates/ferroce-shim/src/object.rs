//! The objects that programs hold: a C struct, and after it what only we see.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::ptr;

use ferroce_abi::*;
use ferroce_provider::{Errno, Error, Provider, Result};

use crate::call;
use crate::context::{Context, Resource};

/// A C struct that heads an [`Object`].
pub(crate) trait Head: Sized {
    /// What we keep with it.
    type Private;

    /// Where it has its `context`.
    const CONTEXT: usize;
    /// Where it has its `handle`, if anywhere.
    const HANDLE: Option<usize>;

    /// Fails if this process may not make or destroy one in `context`.
    fn require_usable(context: &Context) -> Result<()> {
        context.require_own()
    }
}

/// Says what follows a C struct, and names its members.
macro_rules! head {
    ($c:ty, $private:ty, $($context:ident).+ $(, $($handle:ident).+)?) => {
        impl $crate::object::Head for $c {
            type Private = $private;
            const CONTEXT: usize = std::mem::offset_of!($c, $($context).+);
            const HANDLE: Option<usize> = [$(Some(std::mem::offset_of!($c, $($handle).+)),)? None][0];
        }
    };
}
pub(crate) use head;

#[repr(C)]
pub(crate) struct Object<C: Head> {
    /// Programs write to this too.
    c: UnsafeCell<C>,
    context: *mut ibv_context,
    pub id: u32,
    private: C::Private,
}

/// What an object is made of.
pub(crate) struct Parts<C: Head> {
    /// The C struct, but for its `context` and `handle`.
    pub c: C,
    pub private: C::Private,
    pub resource: Resource,
    /// The objects that it keeps busy without the provider knowing.
    pub uses: Vec<u32>,
}

impl<C: Head> Deref for Object<C> {
    type Target = C::Private;

    fn deref(&self) -> &Self::Target {
        &self.private
    }
}

impl<C: Head> Object<C> {
    /// Makes an object. `make` gets its address, by which the provider's events will name it.
    ///
    /// # Safety
    ///
    /// `context` is null or open.
    pub(crate) unsafe fn create(
        context: *mut ibv_context,
        make: impl FnOnce(&Context, u64) -> Result<Parts<C>>,
    ) -> Result<*mut C> {
        // SAFETY: the caller's promise.
        let owner = unsafe { Context::of(context) }?;
        C::require_usable(owner)?;
        let place = Box::<Self>::new_uninit();
        let Parts { c, private, resource, uses } = make(owner, place.as_ptr().addr() as u64)?;
        let id = owner.objects().add(resource, uses);
        let object = Box::into_raw(Box::write(place, Self { c: UnsafeCell::new(c), context, id, private }));
        object.expose_provenance();
        // SAFETY: the offsets are those of members of these types, in a struct that only we can reach yet.
        unsafe {
            object.byte_add(C::CONTEXT).cast::<*mut ibv_context>().write(context);
            if let Some(offset) = C::HANDLE {
                object.byte_add(offset).cast::<u32>().write(id);
            }
        }
        Ok(object.cast())
    }

    /// The object behind a pointer to its C struct, or to the struct that that begins with.
    ///
    /// # Safety
    ///
    /// `pointer` is null, or an object of this kind that stays alive while the result is used.
    #[inline]
    pub(crate) unsafe fn of<'a, Base>(pointer: *mut Base) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { call::input(pointer.cast()) }
    }

    /// As [`of`](Self::of), for the calls that a NIC's library passes to the kernel, which goes by `context` and
    /// `handle`.
    ///
    /// # Safety
    ///
    /// As for `of`.
    pub(crate) unsafe fn checked<'a, Base>(pointer: *mut Base) -> Result<&'a Self> {
        // SAFETY: the caller's promise, and the offsets are those of members of these types.
        unsafe {
            let object = Self::of(pointer)?;
            C::require_usable(object.context())?;
            let intact = pointer.byte_add(C::CONTEXT).cast::<*mut ibv_context>().read() == object.context
                && C::HANDLE.is_none_or(|offset| pointer.byte_add(offset).cast::<u32>().read() == object.id);
            call::require(intact, Errno::ENOENT, "the object's context and handle name no object; overwritten?")?;
            Ok(object)
        }
    }

    /// As [`checked`](Self::checked), for an object that another of `context` is to be built on.
    ///
    /// # Safety
    ///
    /// As for `of`.
    pub(crate) unsafe fn within<'a, Base>(pointer: *mut Base, context: &Context) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        let object =
            unsafe { Self::checked(pointer) }.map_err(|error| Errno::EINVAL.because(error.reason().to_owned()))?;
        call::require(ptr::eq(object.context(), context), Errno::EINVAL, "the objects are of different contexts")?;
        Ok(object)
    }

    /// Destroys an object, and waits for its events to be acknowledged.
    ///
    /// # Safety
    ///
    /// As for [`of`](Self::of), and after a success the object is not used again.
    pub(crate) unsafe fn destroy<Base>(pointer: *mut Base) -> Result<()> {
        // SAFETY: the caller's promise; the object is a box from `create`.
        unsafe {
            let object = Self::checked(pointer)?;
            let kind = match object.context().objects().resource(object.id) {
                // The kernel has destroyed it already, which libibverbs counts as a failure unless it is told not to.
                Some(resource)
                    if !matches!(resource, Resource::Channel(_) | Resource::Hint)
                        && object.context().provider.is_lost()
                        && std::env::var_os("RDMAV_ALLOW_DISASSOC_DESTROY").is_none() =>
                {
                    return Err(Error::device_lost());
                }
                Some(Resource::Cq(_)) => "CQ",
                Some(Resource::Srq(_)) => "SRQ",
                _ => "the QP at",
            };
            object.context().remove(object.id)?;
            object.context().await_acknowledgements(kind, pointer.addr() as u64);
            drop(Box::from_raw(pointer.cast::<Self>()));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        // SAFETY: `create` saw that it is not null, and objects are not used once their context is closed.
        unsafe { Context::of(self.context).unwrap_unchecked() }
    }

    pub(crate) fn c_context(&self) -> *mut ibv_context {
        self.context
    }

    #[inline]
    pub(crate) fn c(&self) -> *mut C {
        self.c.get()
    }
}
