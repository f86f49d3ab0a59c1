//! How the plain options' values are read and written.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ferroce_provider::LinkLayer;
use ferroce_units::{format_time, parse_time};

use super::{LinkKind, MOST_NICS, Parsed};
use crate::profile::link_layer_named;

/// Strips what editors and env files leave around a value: blanks, a byte-order mark, quotes.
///
/// It strips every layer, since a child tidies the value again and must get the same.
pub(super) fn tidy(mut text: &str) -> &str {
    loop {
        text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        match ['"', '\''].iter().find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote)) {
            Some(inside) => text = inside,
            None => return text,
        }
    }
}

/// The items of a list.
pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ';', '\n', '\r']).map(tidy).filter(|item| !item.is_empty())
}

/// A name in the one spelling that it is compared in: lower case, with hyphens between its words.
pub(super) fn keyword(text: &str) -> String {
    tidy(text).to_lowercase().replace(['_', ' '], "-")
}

pub(super) fn show_optional(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

/// For a type that reads itself.
pub(super) fn parse_text<T: FromStr<Err = String>>(value: &mut T, text: &str) -> Parsed {
    text.parse().map(|parsed| *value = parsed)
}

pub(super) fn parse_link(link: &mut LinkKind, text: &str) -> Parsed {
    *link = match &*text.to_ascii_lowercase() {
        "auto" => LinkKind::Auto,
        "rings" => LinkKind::Rings,
        "udp" => LinkKind::Udp,
        _ => return Err(format!("{text:?} is not a link; use auto, rings or udp")),
    };
    Ok(())
}

pub(super) fn parse_interface(net: &mut Option<String>, text: &str) -> Parsed {
    let names: Vec<_> = text.split(',').map(tidy).collect();
    for (index, name) in names.iter().enumerate() {
        if name.is_empty() || name.contains(|c: char| c.is_whitespace() || c.is_control() || c == '/') {
            return Err(format!("{name:?} is not the name of a network interface, such as eth0; `ip link` lists them"));
        }
        if names[..index].contains(name) {
            return Err(format!("{name} is named twice; each NIC needs an interface of its own"));
        }
    }
    if names.len() > MOST_NICS.into() {
        return Err(format!("{} interfaces are named, and there can be {MOST_NICS} NICs", names.len()));
    }
    *net = Some(names.join(","));
    Ok(())
}

pub(super) fn parse_nics(nics: &mut Option<u8>, text: &str) -> Parsed {
    let number = text.parse().ok().filter(|number| (1..=MOST_NICS).contains(number));
    *nics = Some(number.ok_or_else(|| format!("{text:?} is not a number of NICs; use one from 1 to {MOST_NICS}"))?);
    Ok(())
}

pub(super) fn parse_link_layer(layer: &mut Option<LinkLayer>, text: &str) -> Parsed {
    *layer = Some(
        link_layer_named(text).ok_or_else(|| format!("{text:?} is not a link layer; use ethernet or infiniband"))?,
    );
    Ok(())
}

pub(super) fn show_link_layer(layer: &Option<LinkLayer>) -> String {
    show_optional(layer).to_lowercase()
}

pub(super) fn parse_port(port: &mut u16, text: &str) -> Parsed {
    let number = text.parse().ok().filter(|&number| number != 0);
    *port = number.ok_or_else(|| format!("{text:?} is not a UDP port; use a number from 1 to 65535"))?;
    Ok(())
}

pub(super) fn parse_ack_every(every: &mut Option<u32>, text: &str) -> Parsed {
    let number = text.parse().ok().filter(|number| (1..=1024).contains(number));
    *every = Some(number.ok_or_else(|| format!("{text:?} is not a number of packets; use one from 1 to 1024"))?);
    Ok(())
}

pub(super) fn parse_names(names: &mut Vec<String>, text: &str) -> Parsed {
    // libibverbs keeps a name in 64 bytes, and clients build paths from it.
    let check = |name: &str| {
        let fits = name.len() < 64 && name.starts_with(|c: char| c.is_ascii_alphanumeric());
        if fits && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) {
            return Ok(());
        }
        Err(format!("{name:?} is not a device name; use up to 63 letters, digits and \"_-.\", as in mlx5_0"))
    };
    if items(text).next().is_none() {
        return check(text);
    }
    for name in items(text) {
        check(name)?;
        if !names.iter().any(|known| known == name) {
            names.push(name.to_owned());
        }
    }
    Ok(())
}

pub(super) fn parse_switch(switch: &mut bool, text: &str) -> Parsed {
    *switch = match &*text.to_ascii_lowercase() {
        "on" | "true" | "yes" | "1" => true,
        "off" | "false" | "no" | "0" => false,
        _ => return Err(format!("{text:?} is neither on nor off")),
    };
    Ok(())
}

pub(super) fn parse_seed(seed: &mut Option<u64>, text: &str) -> Parsed {
    let number = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    *seed = Some(number.map_err(|_| format!("{text:?} is not a seed; use a whole number from 0 to 2^64 - 1"))?);
    Ok(())
}

/// A switch that is off unless it is given.
pub(super) fn show_flag(on: &bool) -> String {
    String::from(if *on { "on" } else { "" })
}

/// The path is made absolute, so that it means the same to a child with another working directory.
pub(super) fn parse_path(path: &mut Option<PathBuf>, text: &str) -> Parsed {
    if text.is_empty() || text.ends_with('/') {
        return Err(format!("{text:?} is not the name of a file"));
    }
    let absolute = std::path::absolute(text).map_err(|error| format!("cannot tell where {text:?} is: {error}"))?;
    if absolute.to_str().is_none() {
        return Err(format!("{absolute:?} is not UTF-8"));
    }
    *path = Some(absolute);
    Ok(())
}

pub(super) fn show_path(path: &Option<PathBuf>) -> String {
    show_optional(&path.as_ref().map(|path| path.display()))
}

pub(super) fn time_up_to(text: &str, longest: Duration) -> Parsed<Duration> {
    let time = parse_time(text).map_err(|why| why.to_string())?;
    if time > longest { Err(format!("the longest time here is {}", format_time(longest))) } else { Ok(time) }
}
