//! One end of a test connection, and the steps that it takes.

use std::fmt::Display;
use std::time::{Duration, Instant};

use ferroce::{Access, Cq, Device, Endpoint, Errno, Exposed, Pd, QpOptions, RcQp, RemoteRegion, WcStatus};
use serde::{Deserialize, Serialize};

use crate::facts::Step;

/// The steps that carry data, in their order.
pub(super) const STEPS: [Step; 4] = [Step::SmallSend, Step::MtuSend, Step::Write, Step::Read];

const SMALL: usize = 16;
const LARGEST_MTU: usize = 4096;
/// Several packets at any MTU, and a shorter last one.
const BULK: usize = 2 * LARGEST_MTU + 100;
/// Eight tries of 4.096 µs × 2 to this power make about two seconds.
const ACK_TIMEOUT: u8 = 16;
/// Longer than the tries, so that a lost packet is reported by the device's own status.
const STEP_TIMEOUT: Duration = Duration::from_secs(15);

/// The step that failed, and why.
pub(super) type Failure = (Step, String);

pub(super) fn at<E: Display>(step: Step) -> impl Fn(E) -> Failure {
    move |error| (step, error.to_string())
}

/// What the other end needs to reach this one.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Card {
    endpoint: Vec<u8>,
    region: Vec<u8>,
}

pub(super) struct End {
    pd: Pd,
    qp: RcQp,
    sent: Cq,
    received: Cq,
    /// The first half is for the peer to WRITE, the second to READ.
    region: Exposed,
    /// The peer's region and the path MTU, once connected.
    path: Option<(RemoteRegion, usize)>,
}

impl End {
    pub(super) fn new(device: &Device, options: &QpOptions) -> Result<Self, Failure> {
        let make = || -> ferroce::Result<Self> {
            let (pd, sent, received) = (device.alloc_pd()?, device.create_cq(4)?, device.create_cq(4)?);
            let options = options.clone().send_depth(2).recv_depth(2).timeout(ACK_TIMEOUT).recv_cq(&received);
            let mut qp = pd.rc_qp(&sent, &options)?;
            for _ in [Step::SmallSend, Step::MtuSend] {
                qp.recv(pd.alloc(LARGEST_MTU)?, 0)?;
            }
            let region = pd.expose(2 * BULK, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
            region.write(BULK, &pattern(Step::Read, BULK))?;
            Ok(Self { pd, qp, sent, received, region, path: None })
        };
        // A QP is also refused for its port's state or GID table, which is no matter of memory.
        make().map_err(|error| match error.errno() {
            Errno::ENETDOWN | Errno::EADDRNOTAVAIL => at(Step::Open)(error),
            _ => at(Step::Register)(error),
        })
    }

    pub(super) fn card(&self) -> Card {
        Card { endpoint: self.qp.endpoint().to_bytes().into(), region: self.region.remote().to_bytes().into() }
    }

    pub(super) fn connect(&mut self, peer: &Card) -> Result<(), Failure> {
        let endpoint = Endpoint::from_bytes(&peer.endpoint).map_err(at(Step::Connect))?;
        let region = RemoteRegion::from_bytes(&peer.region).map_err(at(Step::Connect))?;
        self.path = Some((region, endpoint.mtu.min(self.qp.endpoint().mtu).bytes() as usize));
        self.qp.connect(&endpoint).map_err(at(Step::Connect))
    }

    /// The peer's region, and the bytes that `step` carries.
    fn plan(&self, step: Step) -> Result<(RemoteRegion, Vec<u8>), Failure> {
        let (remote, mtu) = self.path.ok_or("not connected").map_err(at(step))?;
        let len = match step {
            Step::SmallSend => SMALL,
            Step::MtuSend => mtu,
            _ => BULK,
        };
        Ok((remote, pattern(step, len)))
    }

    /// Takes `step` as the requester.
    pub(super) fn perform(&mut self, step: Step) -> Result<(), Failure> {
        let (remote, bytes) = self.plan(step)?;
        let mut request = || -> ferroce::Result<Vec<u8>> {
            match step {
                Step::Read => self.qp.read(self.pd.alloc(BULK)?, remote.slice(BULK..)?, 0)?,
                Step::Write => self.qp.write(self.pd.alloc_from(&bytes)?, remote.slice(..BULK)?, 0)?,
                _ => self.qp.send(self.pd.alloc_from(&bytes)?, 0)?,
            }
            Ok(self.sent.wait(STEP_TIMEOUT)?.into_buf()?.to_vec())
        };
        // The device's guesses at why a peer is silent are about mistakes in programs, which this test rules out.
        let delivered = request().map_err(|error| match error.status() {
            Some(status @ WcStatus::RetryExceeded) => (step, format!("no answer, {status}")),
            _ => at(step)(error),
        })?;
        compare(step, &delivered, &bytes)
    }

    /// Checks, as the responder, what the peer's `step` delivered.
    pub(super) fn verify(&mut self, step: Step) -> Result<(), Failure> {
        let (_, bytes) = self.plan(step)?;
        match step {
            Step::Read => Ok(()),
            Step::Write => {
                // An adapter may acknowledge a WRITE before the bytes are visible.
                let deadline = Instant::now() + Duration::from_secs(1);
                loop {
                    match compare(step, &self.region.to_vec(..BULK).map_err(at(step))?, &bytes) {
                        Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
                        outcome => return outcome,
                    }
                }
            }
            _ => {
                let completion = self.received.wait(STEP_TIMEOUT).map_err(at(step))?;
                completion.result().map_err(at(step))?;
                compare(step, completion.data(), &bytes)
            }
        }
    }
}

/// Bytes that differ from step to step, are never zero, and do not repeat with any MTU.
fn pattern(step: Step, len: usize) -> Vec<u8> {
    (0..len).map(|index| ((index + 37 * step as usize) % 251 + 1) as u8).collect()
}

fn compare(step: Step, got: &[u8], sent: &[u8]) -> Result<(), Failure> {
    match got.iter().zip(sent).position(|(got, sent)| got != sent) {
        Some(offset) => Err((step, format!("the data is wrong from byte {offset}"))),
        None if got.len() != sent.len() => Err((step, format!("{} bytes of {} arrived", got.len(), sent.len()))),
        None => Ok(()),
    }
}
