//! Datagrams: address handles, Q_Keys, the header in front of the data, and multicast.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use ferroce::{Completion, Destination, Errno, GRH_LEN, Gid, LinkLayer, QpOptions, Request, UdQp, WcOpcode, WcStatus};

use crate::gaps;
use crate::side::{Side, pattern};

cases! {
    data_follows_the_header,
    the_header_of_ipv4_fills_the_last_twenty_bytes,
    the_header_of_ipv6_fills_all_forty,
    a_datagram_names_its_sender,
    a_datagram_carries_an_immediate,
    a_reply_finds_the_sender,
    a_wrong_qkey_is_dropped,
    a_qkey_with_the_top_bit_means_the_senders_own,
    a_datagram_above_the_mtu_fails,
    a_receive_needs_room_for_the_header,
    multicast_reaches_each_member_until_it_leaves,
    a_group_is_joined_through_the_connection_manager,
}

pub(crate) const GROUP: Ipv4Addr = Ipv4Addr::new(239, 255, 47, 91);

/// The GID and a LID of [`GROUP`], which InfiniBand maps as IPoIB does.
pub(crate) fn group_on(side: &Side) -> (Gid, u16) {
    match side.is_infiniband() {
        true => (Gid((0xff12_401b_ffff << 80 | u128::from(GROUP.to_bits() & 0x0fff_ffff)).to_be_bytes()), 0xc001),
        false => (IpAddr::from(GROUP).into(), 0),
    }
}

fn pair(a: &Side, b: &Side, change: impl Fn(QpOptions) -> QpOptions) -> Result<(UdQp, UdQp, Destination)> {
    let (qp, peer) = (a.pd.ud_qp(&a.cq, &change(a.options()))?, b.pd.ud_qp(&b.cq, &change(b.options()))?);
    let destination = qp.destination(&peer.endpoint())?;
    Ok((qp, peer, destination))
}

/// Sends `len` bytes to `destination`, and returns their completion at `peer`.
#[track_caller]
pub(crate) fn deliver(
    (a, qp): (&mut Side, &mut UdQp),
    (b, peer): (&mut Side, &mut UdQp),
    destination: &Destination,
    len: usize,
) -> Result<Completion> {
    peer.recv(b.pd.alloc(GRH_LEN + len)?, 102)?;
    qp.send_to(a.data(len)?, destination, 101)?;
    let _ = a.succeeds(101, WcOpcode::Send)?;
    let datagram = b.succeeds(102, WcOpcode::Recv)?;
    assert_eq!((datagram.byte_len(), datagram.source_qp()), (GRH_LEN + len, Some(qp.qp_num())));
    assert_eq!(datagram.data(), pattern(len));
    Ok(datagram)
}

fn data_follows_the_header(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer, destination) = pair(a, b, |options| options)?;
    for len in [0, 1, 100, a.mtu()?] {
        let _ = deliver((a, &mut qp), (b, &mut peer), &destination, len)?;
    }
    Ok(())
}

/// The header area of 100 bytes sent from one side's `address` to the other's, from which a reply must find its way back.
fn header(a: &mut Side, b: &mut Side, address: impl Fn(&Side) -> Result<IpAddr>) -> Result<Vec<u8>> {
    let on =
        |side: &Side| anyhow::Ok(side.pd.ud_qp(&side.cq, &side.options().address(address(side)?).traffic_class(0x68))?);
    let (mut qp, mut peer) = (on(a)?, on(b)?);
    let destination = qp.destination(&peer.endpoint())?;
    let datagram = deliver((a, &mut qp), (b, &mut peer), &destination, 100)?;
    assert!(datagram.as_raw().flags.contains(ferroce::raw::WcFlags::GRH));
    let back = peer.reply_to(&datagram)?;
    let _ = deliver((b, &mut peer), (a, &mut qp), &back, 0)?;
    Ok(datagram.local().bytes().expect("one buffer")[..GRH_LEN].to_vec())
}

/// UDP, BTH, DETH, the payload and the ICRC.
const UDP_LENGTH: u16 = 8 + 12 + 8 + 100 + 4;

fn the_header_of_ipv4_fills_the_last_twenty_bytes(a: &mut Side, b: &mut Side) -> Result<()> {
    gaps::link_layer(a, LinkLayer::Ethernet)?;
    let area = header(a, b, Side::ipv4)?;
    let (ip, from, to) = (&area[20..], &Gid::from(a.ipv4()?).0[12..], &Gid::from(b.ipv4()?).0[12..]);
    assert_eq!((ip[0], ip[1] & !3, ip[9]), (0x45, 0x68, 17), "version, DSCP and protocol in {ip:02x?}");
    assert_eq!((&ip[2..4], &ip[12..16], &ip[16..]), (&(20 + UDP_LENGTH).to_be_bytes()[..], from, to));
    // Where the first twenty bytes could be IPv6, libibverbs decides by this checksum.
    let sum: u32 = ip.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
    assert!(sum.is_multiple_of(0xffff) || gaps::LOOPED_CHECKSUM.on(b), "the checksum of {ip:02x?}");
    Ok(())
}

fn the_header_of_ipv6_fills_all_forty(a: &mut Side, b: &mut Side) -> Result<()> {
    gaps::link_layer(a, LinkLayer::Ethernet)?;
    let ip = header(a, b, Side::ipv6)?;
    let (from, to) = (&Gid::from(a.ipv6()?).0[..], &Gid::from(b.ipv6()?).0[..]);
    assert_eq!((ip[0], ip[1] & 0xc0, ip[6]), (0x66, 0x80, 17), "version, DSCP and next header in {ip:02x?}");
    assert_eq!((&ip[4..6], &ip[8..24], &ip[24..]), (&UDP_LENGTH.to_be_bytes()[..], from, to));
    Ok(())
}

/// InfiniBand has a header only if the sender asks for one, and else just the LID.
fn a_datagram_names_its_sender(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer, destination) = pair(a, b, |options| options)?;
    let plain = *deliver((a, &mut qp), (b, &mut peer), &destination, 8)?.as_raw();
    assert_eq!(plain.flags.contains(ferroce::raw::WcFlags::GRH), !a.is_infiniband());
    if a.is_infiniband() {
        assert_eq!(plain.slid, qp.endpoint().lid);
        let grh = header(a, b, |side| Ok(side.device.gids(side.device.port())?[0].gid.to_ip()))?;
        assert_eq!((grh[0], grh[1] & 0xf0, grh[6]), (0x66, 0x80, 0x1b), "version, class and next header in {grh:02x?}");
        assert_eq!(grh[4..6], (UDP_LENGTH - 8).to_be_bytes());
        assert_eq!((&grh[8..24], &grh[24..]), (&qp.endpoint().gid.0[..], &peer.endpoint().gid.0[..]));
    }
    Ok(())
}

fn a_datagram_carries_an_immediate(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer, destination) = pair(a, b, |options| options)?;
    peer.recv(b.pd.alloc(GRH_LEN + 2)?, 2)?;
    qp.post(Request::send_inline(b"hi").imm(0x0102_0304).to(&destination))?;
    let datagram = b.succeeds(2, WcOpcode::Recv)?;
    assert_eq!((datagram.imm(), datagram.data()), (Some(0x0102_0304), &b"hi"[..]));
    Ok(())
}

fn a_reply_finds_the_sender(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer, destination) = pair(a, b, |options| options)?;
    let back = deliver((a, &mut qp), (b, &mut peer), &destination, 10).and_then(|asked| Ok(peer.reply_to(&asked)?))?;
    deliver((b, &mut peer), (a, &mut qp), &back, 20).map(drop)
}

fn a_wrong_qkey_is_dropped(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer, destination) = pair(a, b, |options| options)?;
    let mut wrong = destination.clone();
    wrong.qkey ^= 1;
    peer.recv(b.pd.alloc(GRH_LEN + 8)?, 3)?;
    qp.send_to(a.data(8)?, &wrong, 1)?;
    qp.send_to(a.data(4)?, &destination, 2)?;
    let _ = (a.succeeds(1, WcOpcode::Send)?, a.succeeds(2, WcOpcode::Send)?);
    assert_eq!(b.succeeds(3, WcOpcode::Recv)?.data(), pattern(4));
    Ok(())
}

fn a_qkey_with_the_top_bit_means_the_senders_own(a: &mut Side, b: &mut Side) -> Result<()> {
    gaps::OWN_QKEY.skip(a)?;
    let (mut qp, mut peer, mut destination) = pair(a, b, |options| options.qkey(0x1111))?;
    destination.qkey = 0x8000_0000;
    deliver((a, &mut qp), (b, &mut peer), &destination, 8).map(drop)
}

fn a_datagram_above_the_mtu_fails(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer, destination) = pair(a, b, |options| options)?;
    peer.recv(b.pd.alloc(2 * a.mtu()?)?, 2)?;
    qp.send_to(a.data(a.mtu()? + 1)?, &destination, 1)?;
    let status = a.next()?.status();
    assert!(gaps::LONG_DATAGRAM.allows(a, WcStatus::LocalLength, WcStatus::Success).contains(&status), "{status}");
    b.stays_quiet();
    Ok(())
}

fn a_receive_needs_room_for_the_header(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer, destination) = pair(a, b, |options| options)?;
    peer.recv(b.pd.alloc(GRH_LEN + 99)?, 2)?;
    qp.send_to(a.data(100)?, &destination, 1)?;
    let _ = a.succeeds(1, WcOpcode::Send)?;
    if gaps::SHORT_DATAGRAM_RECEIVE.on(b) {
        // This one fits, and so shows whether the first has used the receive up.
        qp.send_to(a.data(4)?, &destination, 3)?;
        let is_kept = b.next()?.data() == pattern(4);
        return gaps::SHORT_DATAGRAM_RECEIVE.unless(!is_kept, b);
    }
    b.fails_locally(2, WcStatus::LocalLength).map(drop)
}

fn multicast_reaches_each_member_until_it_leaves(a: &mut Side, b: &mut Side) -> Result<()> {
    // On InfiniBand only the subnet manager can make a group.
    let mut founder = b.pd.ud_qp(&b.cq, &b.options())?;
    let found = b.is_infiniband().then(|| anyhow::Ok(founder.subscribe(GROUP.into(), b.ipv4()?)?)).transpose()?;
    let (group, lid) = found.and_then(|found| Some((found.gid()?, found.lid()))).unwrap_or(group_on(a));
    // No router forwards it.
    let (mut qp, mut first, _) = pair(a, b, |options| options.hop_limit(1))?;
    let mut second = b.pd.ud_qp(&b.cq, &b.options())?;
    for member in [&mut first, &mut second] {
        member.join(group, lid)?;
        member.recv(b.pd.alloc(GRH_LEN + 8)?, 2)?;
    }
    let everyone = qp.group(group, lid)?;
    qp.send_to(a.data(8)?, &everyone, 1)?;
    let _ = a.succeeds(1, WcOpcode::Send)?;
    let copies = [b.succeeds(2, WcOpcode::Recv)?, b.succeeds(2, WcOpcode::Recv)?];
    assert!(copies.iter().all(|copy| copy.data() == pattern(8)) && copies[0].qp_num() != copies[1].qp_num());

    second.leave(group, lid)?;
    second.recv(b.pd.alloc(GRH_LEN + 8)?, 3)?;
    assert_eq!(deliver((a, &mut qp), (b, &mut first), &everyone, 8)?.qp_num(), first.qp_num());
    b.stays_quiet();
    assert_eq!(second.leave(group, lid).map_err(|error| error.errno()), Err(Errno::EINVAL));
    Ok(())
}

fn a_group_is_joined_through_the_connection_manager(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut member, _) = pair(a, b, |options| options.hop_limit(1))?;
    let (everyone, joined) = (qp.subscribe(GROUP.into(), a.ipv4()?)?, member.subscribe(GROUP.into(), b.ipv4()?)?);
    let _ = deliver((a, &mut qp), (b, &mut member), &everyone, 8)?;
    Ok(member.leave(joined.gid().expect("a group has a GID"), joined.lid())?)
}
