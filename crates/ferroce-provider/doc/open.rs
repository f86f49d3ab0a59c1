// The soft device, on a UDP port of its own, whatever the environment says.
//
// Each file here but `stub.rs` is one expression, since that is all that `include!` takes within a function. The others
// are functions that set something up and lend it to an example. What they make is left to the end of the process.
{
    let mut config = ferroce_soft::Config::default();
    config.port = ferroce_soft::free_port()?;
    ferroce_soft::SoftDevice::open(&config, &config.names()[0])?
}
