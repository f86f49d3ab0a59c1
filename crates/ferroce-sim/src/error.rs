//! What can go wrong.

/// A description or a call that the simulator refuses, with the reason in words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl From<ferroce_provider::Error> for Error {
    fn from(error: ferroce_provider::Error) -> Self {
        Self(error.reason().to_owned())
    }
}

/// Returns an [`Error`] with this text unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error(format!($($reason)+)));
        }
    };
}
pub(crate) use ensure;

pub(crate) fn check_probability(name: &str, value: f64) -> Result<(), Error> {
    ensure!((0.0..=1.0).contains(&value), "{name} is a probability, from 0 to 1, not {value}");
    Ok(())
}
