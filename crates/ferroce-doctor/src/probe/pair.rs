//! The test between two hosts. Both run this same sequence in step, and both come to the same report.

use std::io;

use super::channel::Channel;
use super::end::{End, Failure, STEPS};
use super::{SoftDevice, side};
use crate::Report;
use crate::facts::Gid;
use crate::rules::peer::{self, FailedStep, Meeting, Path};

/// Compares this host with the one at the other end of `channel`, and tries transfers both ways.
///
/// `device` is as in `FERROCE_DEVICE`. An error means that the conversation itself broke off.
pub fn with_peer(mut channel: Channel, device: &str, soft: &dyn SoftDevice) -> io::Result<Report> {
    let (ours, device) = side::open(device.trim(), soft, channel.local);
    let theirs = channel.exchange(&ours)?;
    let mut meeting = Meeting {
        names: ["this host".to_owned(), channel.peer.to_string()],
        sides: [ours, theirs],
        routes: None,
        transfer: None,
    };

    if let (Ok(ours), Ok(theirs), Some(device)) = (&meeting.sides[0].path, &meeting.sides[1].path, device) {
        let route = side::route(ours, theirs);
        let their_route = channel.exchange(&route)?;
        let routes = meeting.routes.insert([route, their_route]);
        if peer::can_connect([ours, theirs], routes) {
            meeting.transfer = Some(transfer(&mut channel, &device, [ours, theirs])?);
        }
    }
    Ok(peer::judge(&meeting))
}

fn transfer(channel: &mut Channel, device: &ferroce::Device, paths: [&Path; 2]) -> io::Result<Result<(), FailedStep>> {
    let gid = paths[0].address.map(|address| Gid {
        address: ferroce::Gid::from(address).0.into(),
        version: peer::common_version(paths),
        interface: None,
    });
    let end = End::new(device, &side::options(Some(paths[0].link), gid.as_ref()));
    let card = channel.exchange(&end.as_ref().map(End::card).map_err(Failure::clone))?;
    let (mut end, card) = match (end, card) {
        (Ok(end), Ok(card)) => (end, card),
        (Err(failure), _) => return Ok(Err(FailedStep { side: 0, failure })),
        (_, Err(failure)) => return Ok(Err(FailedStep { side: 1, failure })),
    };
    if let Some(failed_step) = agree(channel, end.connect(&card))? {
        return Ok(Err(failed_step));
    }
    for step in STEPS {
        for our_turn in [channel.caller, !channel.caller] {
            let mut failed_step = agree(channel, if our_turn { end.perform(step) } else { Ok(()) })?;
            if failed_step.is_none() {
                // Wrong data is charged to the side that sent it, as a lost packet is.
                let checked = agree(channel, if our_turn { Ok(()) } else { end.verify(step) })?;
                failed_step = checked.map(|failed_step| FailedStep { side: 1 - failed_step.side, ..failed_step });
            }
            if let Some(failed_step) = failed_step {
                return Ok(Err(failed_step));
            }
        }
    }
    Ok(Ok(()))
}

/// Tells the peer how a step went here, and returns the failure of either end.
fn agree(channel: &mut Channel, ours: Result<(), Failure>) -> io::Result<Option<FailedStep>> {
    let theirs = channel.exchange(&ours)?;
    Ok([ours, theirs]
        .into_iter()
        .enumerate()
        .find_map(|(side, outcome)| Some(FailedStep { side, failure: outcome.err()? })))
}
