// A client and a server on one channel, whose handshake has got as far as the event `until`.
//
// The server is the listener until it has a request. Their QP numbers are 0x11 and 0x12; the manager needs no real QPs.
{
    use std::time::Duration;
    use ferroce_provider::{Provider, cm::*};

    type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;
    type Example = fn(&dyn ConnectionManager, CmId, CmId, &dyn Fn() -> CmEvent, Duration) -> Outcome;
    const TIMEOUT: Duration = Duration::from_secs(60);

    fn run(until: CmEventKind, example: Example) -> Outcome {
        let device = include!("open.rs");
        let cm = device.connection_manager()?;
        let channel = cm.create_channel()?;
        let next = || cm.get_event(channel, Some(TIMEOUT)).unwrap().expect("an event");
        let (client, mut server) = (cm.create_id(channel, PortSpace::Tcp)?, cm.create_id(channel, PortSpace::Tcp)?);
        let (mut offer, mut answer) = (ConnParam::default(), ConnParam::default());
        (offer.qp_num, answer.qp_num) = (0x11, 0x12);
        cm.bind(server, "127.0.0.1:0".parse()?)?;
        cm.listen(server, 1)?;
        cm.resolve_addr(client, None, cm.route(server)?.local.unwrap(), TIMEOUT)?;
        loop {
            let event = next();
            if event.kind == CmEventKind::ConnectRequest {
                server = event.id;
            }
            match event.kind {
                kind if kind == until => return example(&*cm, client, server, &next, TIMEOUT),
                CmEventKind::AddrResolved => cm.resolve_route(client, TIMEOUT)?,
                CmEventKind::RouteResolved => cm.connect(client, &offer)?,
                CmEventKind::ConnectRequest => cm.accept(server, &answer)?,
                CmEventKind::ConnectResponse => cm.establish(client)?,
                kind => panic!("the handshake ended with {kind}"),
            }
        }
    }
    run
}
