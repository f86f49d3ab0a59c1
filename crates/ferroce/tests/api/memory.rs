//! Buffers, pools, exposed memory and descriptors.

use std::io::{Read, Write};
use std::os::fd::AsFd;

use ferroce::{Access, Endpoint, Errno, Gid, QpOptions, QpType, RemoteRegion, Request, WcStatus};

use crate::mock::Mock;
use crate::{PATIENCE, fails, rig, soft};

#[test]
fn a_buffer_splits_into_disjoint_parts_and_only_neighbours_rejoin() {
    let pd = Mock::open(false).1.alloc_pd().unwrap();
    let mut head = pd.alloc_from(b"abcdef").unwrap();
    let mut middle = head.split_off(2);
    let tail = middle.split_off(2);
    assert_eq!([&*head, &*middle, &*tail], [b"ab", b"cd", b"ef"]);
    fails(head.assign(b"abc"), Errno::EINVAL, "3 bytes do not fit");
    let tail = head.unsplit(tail).unwrap_err().value;
    middle.unsplit(tail).unwrap();
    head.unsplit(middle).unwrap();
    assert_eq!(&*head, b"abcdef");

    let frozen = head.freeze();
    let part = frozen.slice(1..).unwrap().slice(..=1).unwrap();
    assert_eq!(&*part, b"bc");
    fails(part.slice(..3), Errno::EINVAL, "0..3");
    drop(frozen.thaw().unwrap_err());
    assert_eq!(&*part.thaw().unwrap(), b"abcdef");
}

#[test]
fn a_pooled_buffer_returns_when_its_last_part_is_dropped() {
    let pd = Mock::open(false).1.alloc_pd().unwrap();
    let pool = pd.pool(2, 64).unwrap();
    let (mut first, second) = (pool.get().unwrap(), pool.get().unwrap());
    assert!(pool.get().is_none());
    assert_eq!(first.as_ptr_range().end, second.as_ptr());
    let second = first.unsplit(second).unwrap_err().value;
    let parts = [first.split_off(64), first.split_off(10), first];
    for part in parts {
        assert_eq!(pool.available(), 0);
        drop(part);
    }
    assert_eq!(pool.get().map(|buf| buf.len()), Some(64));
    drop((pool, pd));
    assert_eq!(*second, [0; 64]);
}

#[test]
fn impossible_sizes_are_errors() {
    let pd = Mock::open(false).1.alloc_pd().unwrap();
    fails(pd.alloc(usize::MAX), Errno::ENOMEM, "cannot allocate");
    fails(pd.memory().huge_pages().alloc(1 << 46), Errno::ENOMEM, "nr_hugepages");
    fails(pd.pool(0, 8), Errno::EINVAL, "0 buffers");
    fails(pd.pool(usize::MAX, 8), Errno::EINVAL, "a pool cannot");
    fails(pd.expose(0, Access::REMOTE_READ), Errno::EINVAL, "at least one byte");
    fails(pd.memory().iova(0).alloc(8), Errno::EINVAL, "only exposed");
    let exposed = pd.expose(8, Access::REMOTE_READ).unwrap();
    fails(exposed.load_u32_le(5), Errno::EINVAL, "5..9");
    fails(exposed.store_u8(usize::MAX, 0), Errno::EINVAL, "not within the 8 bytes");
    fails(exposed.remote().slice(..=usize::MAX), Errno::EINVAL, "not within");
}

#[test]
fn a_buffer_is_registered_with_no_remote_rights() {
    let (mock, device) = Mock::open(false);
    let pd = device.alloc_pd().unwrap();
    let rights = |lkey: u32| mock.state().get(lkey as usize).attr.access.unwrap();
    let buf = pd.memory().relaxed_ordering().alloc(8).unwrap();
    assert_eq!(rights(buf.lkey()), Access::LOCAL_WRITE | Access::RELAXED_ORDERING);
    let revoked = pd.expose(8, Access::REMOTE_WRITE | Access::MW_BIND).unwrap().revoke().unwrap();
    assert_eq!(rights(revoked.lkey()), Access::LOCAL_WRITE);
}

#[test]
fn a_dma_buf_serves_requests_but_not_the_cpu() {
    let (pd, _cq, mut qp) = rig(&Mock::open(false).1, &QpOptions::new());
    let exposed = pd.memory().expose_dmabuf(tempfile::tempfile().unwrap().as_fd(), 4096, 64, Access::REMOTE_WRITE);
    let exposed = exposed.unwrap();
    qp.read(exposed.span(..).unwrap(), exposed.remote(), 0).unwrap();
    fails(qp.recv(exposed.span(..).unwrap(), 0), Errno::EINVAL, "dma-buf");
    fails(exposed.load_u8(0), Errno::EFAULT, "dma-buf");
}

#[test]
fn a_receive_names_only_addresses_that_the_cpu_may_write() {
    let (pd, _cq, mut qp) = rig(&Mock::open(false).1, &QpOptions::new());
    let srq = pd.srq(1, 1).unwrap();
    for exposed in [
        pd.memory().iova(0x7000).expose(8, Access::LOCAL_WRITE),
        pd.expose(8, Access::LOCAL_WRITE | Access::ZERO_BASED),
        pd.expose(8, Access::REMOTE_READ),
    ] {
        let span = exposed.unwrap().span(..).unwrap();
        fails(qp.recv(span.clone(), 0), Errno::EINVAL, "a receive needs");
        fails(srq.recv([span], 0), Errno::EINVAL, "a receive needs");
    }
}

#[test]
fn a_write_reaches_the_mapped_file() {
    let (pd, mut cq, mut qp) = rig(&soft(), &QpOptions::new());
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(b"0123456789").unwrap();
    fails(pd.memory().expose_file(file.as_file(), 4, 7, Access::REMOTE_READ), Errno::EINVAL, "10-byte file");
    let exposed = pd.memory().expose_file(file.as_file(), 4, 6, Access::REMOTE_WRITE).unwrap();
    qp.post(Request::write_inline(b"xy", exposed.remote().slice(2..).unwrap())).unwrap();
    cq.wait(PATIENCE).unwrap().result().unwrap();
    fails(exposed.revoke(), Errno::EINVAL, "a file");

    let (mut read_only, mut text) = (std::fs::File::open(file.path()).unwrap(), String::new());
    read_only.read_to_string(&mut text).unwrap();
    assert_eq!(text, "012345xy89");
    fails(pd.memory().expose_file(&read_only, 0, 1, Access::REMOTE_WRITE), Errno::EACCES, "writing");
    fails(pd.memory().expose_file(&read_only, 0, 1, Access::MW_BIND), Errno::EACCES, "writing");
    let mut exposed = pd.memory().expose_file(&read_only, 0, 1, Access::REMOTE_READ).unwrap();
    fails(exposed.store_u8(0, 1), Errno::EACCES, "read-only");
    fails(exposed.reregister(&pd, 1, Access::REMOTE_WRITE), Errno::EACCES, "read-only");
}

#[test]
fn rights_can_be_widened_and_then_revoked() {
    let (pd, mut cq, _) = rig(&soft(), &QpOptions::new());
    let [mut qp, mut peer] = [(); 2].map(|()| pd.rc_qp(&cq, &QpOptions::new()).unwrap());
    qp.connect(&peer.endpoint()).unwrap();
    peer.connect(&qp.endpoint()).unwrap();
    let mut exposed = pd.expose(64, Access::REMOTE_READ).unwrap();
    let span = exposed.span(..).unwrap();
    fails(exposed.reregister(&pd, 32, Access::REMOTE_WRITE), Errno::EBUSY, "span");
    drop(span);
    fails(exposed.reregister(&pd, 65, Access::REMOTE_WRITE), Errno::EINVAL, "64 bytes");
    fails(exposed.reregister(&pd, 64, Access::ZERO_BASED), Errno::EINVAL, "ZERO_BASED");
    exposed.reregister(&pd, 32, Access::REMOTE_WRITE).unwrap();

    let remote = exposed.remote();
    qp.post(Request::write_inline(b"yes", remote)).unwrap();
    cq.wait(PATIENCE).unwrap().result().unwrap();
    let buf = exposed.revoke().unwrap();
    qp.post(Request::write_inline(b"no!", remote)).unwrap();
    assert_eq!(cq.wait(PATIENCE).unwrap().status(), WcStatus::RemoteAccess);
    assert_eq!((buf.len(), &buf[..3]), (32, &b"yes"[..]));
}

#[test]
fn descriptors_keep_their_stored_form() {
    let region = RemoteRegion::new(0x1122_3344_5566_7788, 0x100, 0xaabb_ccdd);
    let bytes = *b"FRM\x01\xaa\xbb\xcc\xdd\x11\x22\x33\x44\x55\x66\x77\x88\0\0\0\0\0\0\x01\0";
    assert_eq!(region.to_bytes(), bytes);
    assert_eq!(RemoteRegion::from_bytes(&[&bytes[..], &[0; 9]].concat()).unwrap(), region);

    let mut endpoint = Endpoint::new(QpType::Rc, Gid([7; 16]), 0x01_0203, 0x04_0506);
    (endpoint.qkey, endpoint.max_inline, endpoint.lid, endpoint.responder_resources) = (8, 9, 10, 11);
    let fields = b"\0\x01\x02\x03\0\x04\x05\x06\0\0\0\x08\0\0\0\x09\0\x0a\x01\x0b";
    let mut bytes = [&b"FRE\x01\x02\x02\x02\x03"[..], &[7; 16], fields, &[0; 12]].concat();
    assert_eq!(endpoint.to_bytes()[..], bytes);
    assert_eq!(Endpoint::from_bytes(&bytes).unwrap(), endpoint);

    (0..Endpoint::LEN).for_each(|len| fails(Endpoint::from_bytes(&bytes[..len]), Errno::EINVAL, "has 56 bytes"));
    fails(RemoteRegion::from_bytes(&bytes), Errno::EINVAL, "not a remote region");
    bytes[7] = 9;
    fails(Endpoint::from_bytes(&bytes), Errno::EINVAL, "unknown MTU");
    bytes[3] = 2;
    fails(Endpoint::from_bytes(&bytes), Errno::EINVAL, "format 2");
}

#[test]
fn memory_of_the_programs_is_registered_in_place_and_given_back() {
    let (pd, mut cq, mut qp) = rig(&soft(), &QpOptions::new());
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(b"mapped").unwrap();
    // SAFETY: nothing else has the file.
    let source = pd.register_shared(unsafe { memmap2::Mmap::map(&file) }.unwrap()).unwrap();
    let inbox = vec![0; 8];
    let address = inbox.as_ptr();
    qp.recv(pd.register(inbox).unwrap(), 1).unwrap();
    qp.send(source.clone(), 2).unwrap();
    let mut done = [(); 2].map(|()| cq.wait(PATIENCE).unwrap());
    done.sort_by_key(|completion| completion.id());
    let [received, sent] = done;

    let busy = source.into_inner::<memmap2::Mmap>().unwrap_err();
    assert_eq!(busy.error.errno(), Errno::EBUSY);
    drop(sent);
    let read_only = busy.value.thaw().unwrap_err();
    assert_eq!(read_only.error.errno(), Errno::EACCES);
    assert_eq!(&read_only.value.into_inner::<memmap2::Mmap>().unwrap()[..], b"mapped");

    let mut head = received.into_buf().unwrap().into_inner::<Box<[u8]>>().unwrap_err().value;
    let tail = head.split_off(2);
    let head = head.into_inner::<Vec<u8>>().unwrap_err().value;
    drop(tail);
    let inbox = head.into_inner::<Vec<u8>>().unwrap();
    assert_eq!((inbox.as_ptr(), &inbox[..]), (address, &b"mapped\0\0"[..]));

    assert_eq!(pd.register([1, 2]).unwrap().into_inner::<[u8; 2]>().unwrap(), [1, 2]);
    assert!(pd.register(Vec::new()).unwrap().is_empty());
    assert_eq!(pd.memory().iova(0).register(vec![3]).unwrap_err().value, [3]);
}

#[test]
fn shared_bytes_are_never_written_and_taking_them_back_ends_every_key() {
    let [(pd, ..), (other, mut cq, mut qp)] = [(); 2].map(|()| rig(&soft(), &QpOptions::new()));
    let mut exposed = pd.expose_shared(bytes::Bytes::from_static(b"static")).unwrap();
    fails(exposed.write(0, b"x"), Errno::EACCES, "read-only");
    fails(exposed.reregister(&pd, 6, Access::REMOTE_WRITE), Errno::EACCES, "read-only");
    let exposed = exposed.revoke().unwrap_err().value;

    let remote = exposed.register_in(&other).unwrap();
    assert_eq!(exposed.register_in(&other).unwrap(), remote);
    fails(exposed.register_in(&other.device().alloc_pd().unwrap()), Errno::EINVAL, "another protection domain");
    let mut read = || qp.read(other.alloc(6).unwrap(), remote, 1).map(|()| cq.wait(PATIENCE).unwrap()).unwrap();
    assert_eq!(read().data(), b"static");
    assert_eq!(exposed.into_inner::<bytes::Bytes>().unwrap(), "static");
    assert!(read().result().is_err());
}

#[test]
fn a_failed_registration_returns_the_memory() {
    let device = ferroce::Device::builder().device("soft").free_port().fault("fail@reg_mr:1").open().unwrap();
    let refused = device.alloc_pd().unwrap().expose_owned(vec![1, 2], Access::REMOTE_READ).unwrap_err();
    assert_eq!((refused.error.errno(), refused.value), (Errno::ENOMEM, vec![1, 2]));
}
