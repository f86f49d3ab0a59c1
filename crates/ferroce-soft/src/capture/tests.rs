use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use ferroce_wire::{Headers, Opcode};

use super::*;

const FILE_HEADER: usize = 24;
const RECORD_HEADER: usize = 16;
/// Of a UD packet over IPv4, beside its payload.
const FRAMING: usize = 42 + 20 + 4;

struct Nowhere;

impl Sink for Nowhere {
    fn has_room(&self) -> bool {
        true
    }

    fn push(&mut self, _: &Route, _: TxPacket<'_>) -> Result<(), Fault> {
        Ok(())
    }
}

struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Self {
        Self(std::env::temp_dir().join(format!("ferroce-{:x}.pcap", crate::host::random())))
    }

    fn open(&self) -> Capture {
        Capture::open(&self.0, 4791).unwrap()
    }

    /// Each frame's PSN, or `None` for what is not a whole packet. The last record must end with the file.
    fn psns(&self) -> Vec<Option<u32>> {
        let (bytes, mut psns) = (fs::read(&self.0).unwrap(), Vec::new());
        let mut rest = &bytes[FILE_HEADER..];
        while !rest.is_empty() {
            let [captured, len] = [8, 12].map(|at| bytemuck::pod_read_unaligned::<u32>(&rest[at..at + 4]) as usize);
            let bth = if rest[RECORD_HEADER + 12] == 0x08 { 42 } else { 62 };
            let psn = || u32::from_be_bytes(*rest[RECORD_HEADER + bth + 8..].first_chunk().unwrap());
            psns.push((captured == len).then(psn));
            rest = &rest[RECORD_HEADER + captured..];
        }
        psns
    }

    /// Adds packet 1, and of packet 2 the `written` bytes that fit in the first page, as a process killed there would.
    fn tear(&self, written: usize) {
        let mut victim = self.open();
        let first = 4096 - FILE_HEADER - RECORD_HEADER - FRAMING - written;
        [(1, first), (2, 1000)].into_iter().for_each(|(psn, len)| send(&mut victim, "192.0.2.2", 7, psn, len));
        fs::File::options().write(true).open(&self.0).unwrap().set_len(4096).unwrap();
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

fn datagram(to: &str, src_qp: u32, psn: u32) -> (Route, Headers) {
    let (source, destination) = ("192.0.2.1".parse().unwrap(), to.parse().unwrap());
    let mut headers = Headers::new(Opcode::UD_SEND_ONLY, 9, psn);
    headers.src_qp = src_qp;
    (Route { source, destination, ifindex: 0, traffic_class: 0, hop_limit: 0, source_port: 0 }, headers)
}

fn send(capture: &mut Capture, to: &str, src_qp: u32, psn: u32, len: usize) {
    let (route, headers) = &datagram(to, src_qp, psn);
    capture
        .send(route, TxPacket { headers, payload: Payload::Bytes(&vec![0xee; len]), flip: None }, &mut Nowhere)
        .unwrap();
}

fn receive(capture: &mut Capture, to: &str, src_qp: u32, psn: u32) {
    let (route, headers) = datagram(to, src_qp, psn);
    capture.receive(&route, &Packet { headers, payload: &[0xee; 8] });
}

#[test]
fn each_packet_is_written_once_by_whoever_sees_it_first() {
    let file = Scratch::new();
    let (mut sender, mut receivers) = (file.open(), [file.open(), file.open()]);
    let (insider, outsider) = (7, 8);
    (1..=2).for_each(|psn| send(&mut sender, "192.0.2.2", insider, psn, 8));
    send(&mut sender, "ff0e::1", insider, 3, 8);
    // It may be gone by the time that its packets are read.
    drop(sender);
    for (src_qp, psn) in [(outsider, 4), (insider, 1), (insider, 2), (outsider, 4), (outsider, 5)] {
        receive(&mut receivers[0], "192.0.2.2", src_qp, psn);
    }
    for (src_qp, psn) in [(insider, 3), (outsider, 6), (outsider, 7)] {
        receivers.iter_mut().for_each(|member| receive(member, "ff0e::1", src_qp, psn));
    }
    assert_eq!(file.psns(), [1, 2, 3, 4, 4, 5, 6, 7].map(Some));
}

#[test]
fn a_record_torn_by_a_kill_does_not_spoil_the_rest() {
    for (written, mended) in [(502, &[Some(1), None, Some(3)][..]), (6, &[Some(1), Some(3)])] {
        let file = Scratch::new();
        let (mut survivor, mut receiver) = (file.open(), file.open());
        file.tear(written);
        finish(&file.0);
        receive(&mut receiver, "192.0.2.2", 7, 1);
        send(&mut survivor, "192.0.2.2", 8, 3, 8);
        receive(&mut receiver, "192.0.2.2", 8, 3);
        assert_eq!(file.psns(), mended);

        let file = Scratch::new();
        file.tear(written);
        finish(&file.0);
        assert_eq!(file.psns(), [Some(1)]);
    }
}

#[test]
fn a_capture_is_emptied_only_when_asked_and_not_in_use() {
    let file = Scratch::new();
    send(&mut file.open(), "192.0.2.2", 7, 1, 8);
    let mut writer = file.open();
    prepare(&file.0, true).unwrap();
    send(&mut writer, "192.0.2.2", 7, 2, 8);
    drop(writer);
    prepare(&file.0, false).unwrap();
    assert_eq!(file.psns(), [Some(1), Some(2)]);
    prepare(&file.0, true).unwrap();
    assert_eq!(file.psns(), []);
}

#[test]
fn another_kind_of_file_is_refused_and_kept() {
    let file = Scratch::new();
    let refusal = |path: &Path, afresh| prepare(path, afresh).unwrap_err().reason().to_owned();
    for (contents, afresh, says) in
        [(&b"int main"[..], true, "not a capture"), (b"\n\r\r\n...", false, "another program's")]
    {
        fs::File::create(&file.0).unwrap().write_all(contents).unwrap();
        assert!(refusal(&file.0, afresh).contains(says));
        assert_eq!(fs::read(&file.0).unwrap(), contents);
    }
    assert!(refusal(&std::env::temp_dir(), true).contains("not a regular file"));
    assert!(refusal(&file.0.join("run.pcap"), true).contains("cannot write the capture"));
}

#[test]
fn another_program_s_capture_is_neither_emptied_nor_shortened() {
    let file = Scratch::new();
    file.tear(502);
    let mut contents = fs::read(&file.0).unwrap();
    // The snapshot lengths of scapy and of tcpdump.
    for snap_len in [65_535_u32, 262_144] {
        contents[16..20].copy_from_slice(&snap_len.to_ne_bytes());
        fs::write(&file.0, &contents).unwrap();
        assert!(prepare(&file.0, true).unwrap_err().reason().contains("another program's"));
        finish(&file.0);
        assert!(fs::read(&file.0).unwrap() == contents);
    }
}

#[test]
fn only_the_end_of_a_long_capture_is_read() {
    let file = Scratch::new();
    let (mut reader, mut survivor, mut sender) = (Pcap::open(&file.0).unwrap(), file.open(), file.open());
    // Each payload is a piece of a capture itself.
    (0..40).for_each(|psn| send(&mut sender, "192.0.2.2", 6, psn, 20));
    let records = fs::read(&file.0).unwrap().split_off(FILE_HEADER);
    let ((route, headers), count) = (&datagram("192.0.2.2", 7, 1), file::LOOK_BACK as usize / 4096 + 500);
    for _ in 0..count {
        sender.send(route, TxPacket { headers, payload: Payload::Bytes(&records), flip: None }, &mut Nowhere).unwrap();
    }
    drop(sender);
    let mut read = 0;
    reader.read_on(|frame| {
        assert_eq!(frame::parse(frame).unwrap().packet.headers.src_qp, 7);
        read += (RECORD_HEADER + frame.len()) as u64;
    });
    assert!((file::LOOK_BACK - 8192..=file::LOOK_BACK).contains(&read), "{read}");

    // A walk from the start would stop at this header, and never come to the torn record.
    let raw = fs::File::options().write(true).open(&file.0).unwrap();
    let set_first_header = |bytes: &[u8]| raw.write_all_at(bytes, FILE_HEADER as u64).unwrap();
    set_first_header(&[0; RECORD_HEADER]);
    raw.set_len((raw.metadata().unwrap().len() - 1) / 4096 * 4096).unwrap();
    send(&mut survivor, "192.0.2.2", 8, 2, 8);
    set_first_header(&records[..RECORD_HEADER]);
    assert_eq!(file.psns()[40 + count - 2..], [Some(1), None, Some(2)]);
}
