// A connection manager, a channel with one new identifier, and a wait for its next event.
{
    use std::time::Duration;
    use ferroce_provider::{Provider, cm::*};

    type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;
    const TIMEOUT: Duration = Duration::from_secs(60);

    fn run(example: fn(&dyn ConnectionManager, CmChannel, CmId, &dyn Fn() -> CmEvent, Duration) -> Outcome) -> Outcome {
        let device = include!("open.rs");
        let cm = device.connection_manager()?;
        let channel = cm.create_channel()?;
        let next = || cm.get_event(channel, Some(TIMEOUT)).unwrap().expect("an event");
        example(&*cm, channel, cm.create_id(channel, PortSpace::Tcp)?, &next, TIMEOUT)
    }
    run
}
