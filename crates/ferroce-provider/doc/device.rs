// A device, with a domain, a CQ and the address of 4096 spare bytes.
{
    use ferroce_provider::*;

    type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;

    fn run(example: fn(&dyn Provider, PdHandle, CqHandle, u64) -> Outcome) -> Outcome {
        let device = include!("open.rs");
        // SAFETY: it names no channel.
        let (cq, _) = unsafe { device.create_cq(&CqInit::new(16)) }?;
        let addr = vec![0u8; 4096].leak().as_mut_ptr().expose_provenance() as u64;
        example(&device, device.alloc_pd()?, cq, addr)
    }
    run
}
