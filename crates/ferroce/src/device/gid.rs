//! Which GID to send from. The index of an address differs between hosts and moves, so it is never configured.

use std::net::IpAddr;

use crate::{Gid, GidEntry, GidType, LinkLayer};

/// The entry for `address`, or else the best one. The error completes a sentence that starts with the port.
pub(crate) fn choose(
    table: &[GidEntry],
    link_layer: LinkLayer,
    address: Option<IpAddr>,
    gid_type: Option<GidType>,
) -> Result<&GidEntry, String> {
    let infiniband = link_layer == LinkLayer::InfiniBand;
    let gid_type = gid_type.unwrap_or(if infiniband { GidType::InfiniBand } else { GidType::RoceV2 });
    // A container that has no interface on this device can still use the host's entries.
    let found = [false, true].into_iter().find_map(|foreign| {
        let is_fit = |entry: &&GidEntry| (entry.gid_type, entry.foreign) == (gid_type, foreign);
        let mut entries = table.iter().filter(is_fit).filter(|entry| entry.gid != Gid::default());
        match address {
            Some(address) => entries.find(|entry| entry.gid == Gid::from(address)),
            // Without IP routing, the port's own link-local GID is the one that every peer can reach.
            None if gid_type != GidType::RoceV2 => entries.next(),
            None => best(entries.filter(|entry| !is_link_local(entry.gid.to_ip()))),
        }
    });
    found.ok_or_else(|| {
        let wanted = match address {
            Some(address) => format!("has no {gid_type} GID for {address}"),
            None if infiniband => format!("has no {gid_type} GID"),
            None => format!("has no routable {gid_type} GID; give its network interface an IP address"),
        };
        let held: Vec<_> = table.iter().map(|entry| format!("{} ({})", entry.gid.to_ip(), entry.gid_type)).collect();
        format!("{wanted}; its table holds {}", if held.is_empty() { "nothing".to_owned() } else { held.join(", ") })
    })
}

/// The first IPv4 entry, or else the first. A loopback address counts only where the device lists it first.
fn best<'a>(mut entries: impl Iterator<Item = &'a GidEntry>) -> Option<&'a GidEntry> {
    let first = entries.next()?;
    if first.gid.to_ip().is_ipv4() {
        return Some(first);
    }
    entries.find(|entry| matches!(entry.gid.to_ip(), IpAddr::V4(address) if !address.is_loopback())).or(Some(first))
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GidType::{InfiniBand, RoceV1, RoceV2};

    /// As ConnectX lays it out: each address twice, v1 first, at the even index given.
    fn connectx(addresses: &[(u32, &str)]) -> Vec<GidEntry> {
        addresses.iter().flat_map(|&(at, text)| [entry(at, text, RoceV1), entry(at + 1, text, RoceV2)]).collect()
    }

    fn entry(index: u32, address: &str, gid_type: GidType) -> GidEntry {
        let mut entry = GidEntry::default();
        (entry.index, entry.gid, entry.gid_type) = (index, address.parse::<IpAddr>().unwrap().into(), gid_type);
        entry
    }

    fn index(table: &[GidEntry], address: Option<&str>, gid_type: Option<GidType>) -> Result<u32, String> {
        choose(table, LinkLayer::Ethernet, address.map(|text| text.parse().unwrap()), gid_type).map(|e| e.index)
    }

    const MAC: &str = "fe80::e42:a1ff:fe12:3456";

    #[test]
    fn the_default_is_the_first_routable_v2_entry_and_ipv4_if_there_is_one() {
        assert_eq!(index(&connectx(&[(0, MAC), (2, "10.0.0.12")]), None, None), Ok(3));
        assert_eq!(index(&connectx(&[(0, MAC), (2, "2001:db8::1"), (4, "10.0.0.12")]), None, None), Ok(5));
        assert_eq!(index(&connectx(&[(0, MAC), (2, "2001:db8::1"), (4, "2001:db8::2")]), None, None), Ok(3));
        assert_eq!(index(&connectx(&[(0, MAC), (2, "169.254.3.4"), (4, "10.0.0.12")]), None, None), Ok(5));
    }

    #[test]
    fn holes_and_zero_entries_are_passed_over() {
        assert_eq!(index(&connectx(&[(2, "::"), (8, MAC), (10, "10.0.0.12")]), None, None), Ok(11));
    }

    #[test]
    fn another_namespaces_entries_come_last() {
        let mut table = connectx(&[(0, MAC), (2, "10.0.0.1"), (4, "2001:db8::12")]);
        table[..4].iter_mut().for_each(|entry| entry.foreign = true);
        assert_eq!(index(&table, None, None), Ok(5));
        assert_eq!(index(&table[..4], None, None), Ok(3));
    }

    #[test]
    fn an_address_is_found_wherever_it_has_moved() {
        let before = connectx(&[(0, MAC), (2, "10.0.0.12"), (4, "10.1.0.12")]);
        let after = connectx(&[(0, MAC), (4, "10.1.0.12"), (6, "10.0.0.12")]);
        assert_eq!(index(&before, Some("10.0.0.12"), None), Ok(3));
        assert_eq!(index(&after, Some("10.0.0.12"), None), Ok(7));
        assert_eq!(index(&after, Some("::ffff:10.0.0.12"), None), Ok(7));
    }

    #[test]
    fn v1_and_link_local_entries_are_used_only_on_request() {
        let table = connectx(&[(0, MAC), (2, "10.0.0.12")]);
        assert_eq!(index(&table, Some(MAC), None), Ok(1));
        assert_eq!(index(&table, None, Some(RoceV1)), Ok(0));
        assert_eq!(index(&table, Some("10.0.0.12"), Some(RoceV1)), Ok(2));
        assert!(index(&table[..2], None, None).unwrap_err().contains("give its network interface an IP address"));
        assert!(index(&[entry(0, "10.0.0.12", RoceV1)], None, None).unwrap_err().contains("10.0.0.12 (ROCE_V1)"));
    }

    #[test]
    fn a_missing_address_lists_those_that_exist() {
        let why = index(&connectx(&[(2, "10.0.0.12")]), Some("10.0.0.13"), None).unwrap_err();
        assert!(why.contains("no ROCE_V2 GID for 10.0.0.13") && why.contains("10.0.0.12 (ROCE_V2)"), "{why}");
    }

    #[test]
    fn loopback_is_chosen_only_where_it_comes_first() {
        assert_eq!(index(&[entry(0, "127.0.0.1", RoceV2), entry(4, "10.0.0.12", RoceV2)], None, None), Ok(0));
        assert_eq!(index(&[entry(0, "2001:db8::1", RoceV2), entry(4, "127.0.0.1", RoceV2)], None, None), Ok(0));
    }

    #[test]
    fn infiniband_uses_the_port_gid() {
        let table = [entry(0, "fe80::c42:a103:12:3456", InfiniBand)];
        assert_eq!(choose(&table, LinkLayer::InfiniBand, None, None), Ok(&table[0]));
    }
}
