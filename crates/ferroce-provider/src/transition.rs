//! The QP state machine: which moves exist, and which attributes each takes.

use crate::{Errno, QpAttr, QpAttrMask as Mask, QpState, QpType, Result};

/// The attributes that a move requires, and those that it also allows. As in Linux.
fn rule(qp_type: QpType, from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    use QpState::{Error, Init, Reset, Rtr, Rts, SqDrained, SqError};

    let none = Mask::empty();
    let only = |wanted: bool, mask: Mask| if wanted { mask } else { none };
    let reliable = |mask| only(qp_type == QpType::Rc, mask);
    let connected = |mask| only(qp_type != QpType::Ud, mask);
    let admission = if qp_type == QpType::Ud { Mask::QKEY } else { Mask::ACCESS_FLAGS };
    let placement = Mask::PKEY_INDEX | Mask::PORT | admission;
    let running = Mask::CUR_STATE | admission | reliable(Mask::MIN_RNR_TIMER);
    let responding = reliable(Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER);
    let requesting = reliable(Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC);

    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (placement, none),
        (Init, Init) => (none, placement),
        (Init, Rtr) => (
            connected(Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN) | responding,
            Mask::PKEY_INDEX | admission,
        ),
        (Rtr, Rts) => (Mask::SQ_PSN | requesting, running),
        (Rts | SqDrained, Rts) => (none, running),
        (Rts, SqDrained) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        (SqDrained, SqDrained) => {
            (none, Mask::PKEY_INDEX | admission | connected(Mask::AV) | reliable(Mask::PORT) | responding | requesting)
        }
        (SqError, Rts) => (none, Mask::CUR_STATE | admission),
        _ => return None,
    })
}

fn names(mask: Mask) -> String {
    mask.iter_names().map(|(name, _)| format!("IBV_QP_{name}")).collect::<Vec<_>>().join(", ")
}

impl QpAttr {
    /// Checks that these attributes make a legal move from the state `from`, and names what does not.
    pub fn check_transition(&self, qp_type: QpType, from: QpState) -> Result<()> {
        let to = self.state.unwrap_or(from);
        let refuse = |reason: String| Err(Errno::EINVAL.because(reason));
        let Some((required, optional)) = rule(qp_type, from, to) else {
            return refuse(format!("a QP cannot move from {from} to {to}; the way up is RESET, INIT, RTR, RTS"));
        };
        let missing = required - self.mask();
        if !missing.is_empty() {
            return refuse(format!("{from} to {to} on this {qp_type} QP also needs {}", names(missing)));
        }
        let surplus = self.mask() - required - optional - Mask::STATE;
        if !surplus.is_empty() {
            return refuse(format!("{from} to {to} on this {qp_type} QP does not take {}", names(surplus)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_attributes_at_fault() {
        let mut attr = QpAttr::to_state(QpState::Init);
        attr.port = Some(1);
        let error = attr.check_transition(QpType::Ud, QpState::Reset).unwrap_err();
        assert_eq!(error.reason(), "RESET to INIT on this UD QP also needs IBV_QP_PKEY_INDEX, IBV_QP_QKEY");

        attr.qkey = Some(7);
        assert_eq!(attr.check_transition(QpType::Ud, QpState::Init), Ok(()));
        let error = attr.check_transition(QpType::Rc, QpState::Init).unwrap_err();
        assert_eq!(error.reason(), "INIT to INIT on this RC QP does not take IBV_QP_QKEY");
    }
}
