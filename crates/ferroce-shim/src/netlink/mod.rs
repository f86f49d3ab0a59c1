//! Answers `NETLINK_RDMA` in the kernel's place, for iproute2's `rdma` and for libraries that ask about a device.
//!
//! | Module | Is |
//! |---|---|
//! | [`calls`] | libc's socket functions, which we interpose |
//! | [`socket`] | the socket that the program gets, and the way of a reply into it |
//! | [`message`] | netlink's headers and attributes |
//! | [`nldev`] | the answer to each command |

mod calls;
mod message;
mod nldev;
mod socket;
