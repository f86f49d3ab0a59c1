//! Finds the likely cause of a program's failure in the rest of the paste, and lists errors that are not understood.

use super::Exam;
use crate::report::Code::{self, *};
use crate::report::Level;

/// For each failure, the warnings that can bring it about, likeliest first.
const SUSPECTS: &[(Code, &[Code])] = &[
    (ConnectFailed, &[GidEmpty, GidIndexWrong, GidStale, NoAddress, FirstGidEmpty, MixedLinkLayers, FirmwareError]),
    (NeighbourUnresolved, &[GidIndexWrong, GidStale, NoAddress, SharedSubnet, LinkFlapped]),
    (NoRoute, &[GidIndexWrong, NoAddress, ZeroGuid]),
    (MemoryNotPinnable, &[PeerMemoryMissing]),
    (RegistrationFailed, &[PeerMemoryMissing, TooManyMappings]),
    (QueueCreationFailed, &[FirmwareError, ProviderMismatch]),
    (NoTransport, &[NoSuchDevice]),
    (
        PeerSilent,
        &[
            GidEmpty,
            LinkFlapped,
            FirmwareError,
            GidIndexWrong,
            GidStale,
            MixedLinkLayers,
            SharedSubnet,
            DscpMismatch,
            RoceV1Only,
        ],
    ),
];

/// Replaces a failure's list of possible causes with the one for which there is evidence.
pub(super) fn likely_causes(exam: &mut Exam<'_>) {
    for (failure, suspects) in SUSPECTS {
        let find = |code, level| exam.findings.iter().position(|found| found.code == code && found.level == level);
        let suspect = suspects.iter().find_map(|suspect| find(*suspect, Level::Warning));
        if let Some((failure, suspect)) = find(*failure, Level::Fault).zip(suspect) {
            let (suspect, failure) = (exam.findings[suspect].clone(), &mut exam.findings[failure]);
            failure.message += &format!("; the likely cause is that {}", suspect.message);
            (failure.advice, failure.commands) = (None, suspect.commands);
        }
    }
}

/// Beside a fault that stops RDMA, other errors most often follow from it.
pub(super) fn unread_errors(exam: &mut Exam<'_>, broken: bool) {
    let lines = &exam.facts.unread_errors;
    if lines.is_empty() {
        return;
    }
    if broken {
        exam.note(ErrorNotUnderstood, "", "other errors are not understood; they may follow from the fault")
            .cite(lines);
    } else {
        exam.warn(ErrorNotUnderstood, "", "the paste has an error that is not understood")
            .cite(lines)
            .advise("If the two hosts pass a transfer, look at the program and its libraries.")
            .run(super::verdict::BETWEEN_HOSTS);
    }
}
