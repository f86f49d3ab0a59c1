//! The names of the kinds of finding, for options that take one.

/// Those that any run can have.
pub const KINDS: &[&str] = &[
    "failed-call",
    "failed-request",
    "refused-request",
    "flushed-request",
    "failed-peer",
    "endless-wait",
    "stopped-peer",
    "turned-away",
    "last-words",
    "dropped-message",
    "exhausted",
    "device-lost",
    "fork",
    "bad-option",
    "capture-failed",
    "fault",
    "seed",
    "ignored-limit",
    "no-traffic",
    "slow-fabric",
    "pfc-deadlock",
];

/// Those that only strict checks find.
pub const STRICT_KINDS: &[&str] = &[
    "send-buffer-changed",
    "send-buffer-unmapped",
    "region-deregistered",
    "region-unmapped",
    "region-remapped",
    "cq-too-small",
    "path-mtus-differ",
    "path-mtu-above-port",
    "read-depths-differ",
    "send-before-receive",
];
