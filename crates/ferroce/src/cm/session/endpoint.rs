//! What sessions and streams do alike.

use super::Protocol;
use crate::cm::connection::check_plain;
use crate::cm::queue::{Interest, Queue};
use crate::cm::state::State;
use crate::waiting::{Deadline, Mode, Ticket, block_on};
use crate::{Connection, Result};

/// The two layers of a connection that has been taken over.
pub(super) fn layers(state: &mut State) -> (&mut Protocol, &mut Queue) {
    (state.protocol.as_mut().expect("a session has its protocol"), &mut state.queue)
}

pub(super) fn take_over(connection: &Connection, is_stream: bool) -> Result<()> {
    connection.shared().with(|state| {
        check_plain(state)?;
        state.protocol = Some(Box::new(Protocol::start(&mut state.queue, is_stream)?));
        state.queue.sleepers.wake_all();
        Ok(())
    })
}

pub(super) fn with<T>(connection: &Connection, call: impl FnOnce(&mut Protocol, &mut Queue) -> T) -> T {
    connection.shared().with(|state| {
        let (protocol, queue) = layers(state);
        call(protocol, queue)
    })
}

/// Runs a call that queues something to send. If that is left waiting, credits may have come that nobody has seen.
pub(super) fn sending<T>(
    state: &mut State,
    mode: Mode,
    call: impl FnOnce(&mut Protocol, &mut Queue) -> Option<T>,
) -> Option<T> {
    let (protocol, queue) = layers(state);
    protocol.blocks = mode == Mode::Blocking;
    let outcome = call(protocol, queue)?;
    if protocol.has_unsent() {
        state.drive();
    }
    Some(outcome)
}

pub(super) fn flushed(state: &mut State, _: Ticket) -> Option<Result<()>> {
    let (protocol, queue) = layers(state);
    protocol.flushed(queue)
}

/// Says that nothing more will come, and is ready once the peer's device has heard.
pub(super) fn finished(state: &mut State, ticket: Ticket) -> Option<Result<()>> {
    let (protocol, queue) = layers(state);
    protocol.finish(queue);
    if state.is_sending() { None } else { flushed(state, ticket) }
}

pub(super) const TAKE_ALL: &str = "take all that was sent";

pub(super) async fn close(connection: &Connection, mode: Mode) -> Result<()> {
    let deadline = connection.deadline();
    let sent = connection.until(mode, &deadline, Interest::Progress, TAKE_ALL, finished).await;
    let answered = |state: &mut State, _| (layers(state).0.calls.are_settled()).then_some(Ok(()));
    let done = match sent {
        Ok(()) => connection.until(mode, &deadline, Interest::Progress, "answer our calls", answered).await,
        failed => failed,
    };
    done.inspect_err(|_| _ = connection.disconnect())?;
    connection.close_in(mode, &deadline).await
}

/// Says that nothing more will come. A thread then waits for that to arrive, since its process may be about to exit.
/// A task must not, and leaves it to the reactor.
pub(super) fn finish_on_drop(connection: &Connection) {
    if !connection.pd().context().in_owning_process() {
        return;
    }
    let (blocks, linger) = with(connection, |protocol, queue| {
        protocol.finish(queue);
        (protocol.blocks && protocol.is_greeted(), queue.linger)
    });
    if blocks && !std::thread::panicking() {
        let deadline = Deadline::after(connection.pd().device().as_raw(), Some(linger));
        if block_on(connection.until(Mode::Blocking, &deadline, Interest::Progress, TAKE_ALL, finished)).is_err() {
            _ = connection.disconnect();
        }
    }
}
