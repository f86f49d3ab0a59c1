//! The transport headers as a plain value.

use crate::layout::{Aeth, AtomicAckEth, AtomicEth, Bth, CnpReserved, Deth, ImmDt, Reth, SeqEth, put, take};
use crate::multipath::Sequencing;
use crate::opcode::Extensions;
use crate::{ICRC_LEN, Opcode, Syndrome, pad_len};

/// The transport headers of one packet, in host order.
///
/// Fields of a header that the opcode lacks are not emitted, and parse as zero. QP numbers, the PSN and the MSN are
/// emitted modulo 2^24.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    /// BTH: the operation, which decides what other headers there are.
    pub opcode: Opcode,
    /// BTH: the receiver should raise a solicited event.
    pub solicited: bool,
    /// BTH: the path migration state. ConnectX sets it, Soft-RoCE does not.
    pub migreq: bool,
    /// BTH: the responder must acknowledge this packet.
    pub ack_request: bool,
    /// BTH: forward explicit congestion notification.
    pub fecn: bool,
    /// BTH: backward explicit congestion notification.
    pub becn: bool,
    /// BTH: the partition key.
    pub pkey: u16,
    /// BTH: the destination QP number.
    pub dest_qp: u32,
    /// BTH: the packet sequence number.
    pub psn: u32,
    /// The multipath mode's own header.
    pub sequencing: Sequencing,
    /// DETH: the queue key.
    pub qkey: u32,
    /// DETH: the source QP number.
    pub src_qp: u32,
    /// RETH or AtomicETH: the remote address.
    pub va: u64,
    /// RETH or AtomicETH: the remote key.
    pub rkey: u32,
    /// RETH: the length of the whole request.
    pub dma_len: u32,
    /// AtomicETH: the value to swap in or to add.
    pub swap_add: u64,
    /// AtomicETH: the value to compare with.
    pub compare: u64,
    /// AETH: ACK or NAK.
    pub syndrome: Syndrome,
    /// AETH: the message sequence number.
    pub msn: u32,
    /// AtomicAckETH: what the target held before the operation.
    pub original: u64,
    /// ImmDt or IETH: the immediate data, or the key to invalidate.
    pub imm_or_rkey: u32,
}

impl Headers {
    /// Headers in the default partition with MigReq set, as ConnectX sends them, and all else zero.
    #[inline]
    pub const fn new(opcode: Opcode, dest_qp: u32, psn: u32) -> Self {
        Self {
            opcode,
            solicited: false,
            migreq: true,
            ack_request: false,
            fecn: false,
            becn: false,
            pkey: 0xffff,
            dest_qp,
            psn,
            sequencing: Sequencing::NONE,
            qkey: 0,
            src_qp: 0,
            va: 0,
            rkey: 0,
            dma_len: 0,
            swap_add: 0,
            compare: 0,
            syndrome: Syndrome::from_byte(0),
            msn: 0,
            original: 0,
            imm_or_rkey: 0,
        }
    }

    /// The length of the packet: headers, payload, padding and ICRC.
    #[inline]
    pub const fn packet_len(&self, payload_len: usize) -> usize {
        self.opcode.header_len() + payload_len + pad_len(payload_len) + ICRC_LEN
    }

    /// Writes the headers to the front of `buffer`, with the pad count for `payload_len`, and returns their length.
    /// The payload, [`pad_len`] zeros and the ICRC are for the caller to append.
    ///
    /// # Panics
    /// If `buffer` is shorter than [`Opcode::header_len`].
    #[inline]
    pub fn emit(&self, payload_len: usize, mut buffer: &mut [u8]) -> usize {
        let (out, opcode) = (&mut buffer, self.opcode);
        put(out, self.bth(payload_len));
        if opcode.has(Extensions::SEQ_ETH) {
            put(out, 0_u8);
            put(out, self.sequencing);
        }
        if opcode.has(Extensions::DETH) {
            put(out, Deth { qkey: self.qkey.to_be_bytes(), reserved: 0, src_qp: self.src_qp.into() });
        }
        let (va, rkey) = (self.va.to_be_bytes(), self.rkey.to_be_bytes());
        if opcode.has(Extensions::RETH) {
            put(out, Reth { va, rkey, dma_len: self.dma_len.to_be_bytes() });
        }
        if opcode.has(Extensions::ATOMIC_ETH) {
            put(
                out,
                AtomicEth { va, rkey, swap_add: self.swap_add.to_be_bytes(), compare: self.compare.to_be_bytes() },
            );
        }
        if opcode.has(Extensions::AETH) {
            put(out, Aeth { syndrome: self.syndrome.byte(), msn: self.msn.into() });
        }
        if opcode.has(Extensions::ATOMIC_ACK_ETH) {
            put::<AtomicAckEth>(out, self.original.to_be_bytes());
        }
        if opcode.has(Extensions::IMM_OR_IETH) {
            put::<ImmDt>(out, self.imm_or_rkey.to_be_bytes());
        }
        if opcode.has(Extensions::CNP_RESERVED) {
            put(out, CnpReserved::default());
        }
        opcode.header_len()
    }

    #[inline]
    fn bth(&self, payload_len: usize) -> Bth {
        let bit = |set: bool, mask: u8| if set { mask } else { 0 };
        let pad = (pad_len(payload_len) as u8) << Bth::PAD_SHIFT;
        Bth {
            opcode: self.opcode.byte(),
            flags: bit(self.solicited, Bth::SOLICITED) | bit(self.migreq, Bth::MIGREQ) | pad,
            pkey: self.pkey.to_be_bytes(),
            congestion: bit(self.fecn, Bth::FECN) | bit(self.becn, Bth::BECN),
            dest_qp: self.dest_qp.into(),
            ack: bit(self.ack_request, Bth::ACK_REQUEST),
            psn: self.psn.into(),
        }
    }

    /// Decodes `bth` and takes the extension headers from the front of `rest`. `None` if they are cut short.
    #[inline(always)]
    pub(crate) fn parse(opcode: Opcode, bth: &Bth, rest: &mut &[u8]) -> Option<Self> {
        let mut headers = Self {
            solicited: bth.flags & Bth::SOLICITED != 0,
            migreq: bth.flags & Bth::MIGREQ != 0,
            ack_request: bth.ack & Bth::ACK_REQUEST != 0,
            fecn: bth.congestion & Bth::FECN != 0,
            becn: bth.congestion & Bth::BECN != 0,
            pkey: u16::from_be_bytes(bth.pkey),
            ..Self::new(opcode, bth.dest_qp.into(), bth.psn.into())
        };
        if opcode.has(Extensions::SEQ_ETH) {
            let [_, sequencing @ ..] = *take::<SeqEth>(rest)?;
            headers.sequencing = bytemuck::cast(sequencing);
        }
        if opcode.has(Extensions::DETH) {
            let deth: &Deth = take(rest)?;
            headers.qkey = u32::from_be_bytes(deth.qkey);
            headers.src_qp = deth.src_qp.into();
        }
        if opcode.has(Extensions::RETH) {
            let reth: &Reth = take(rest)?;
            headers.va = u64::from_be_bytes(reth.va);
            headers.rkey = u32::from_be_bytes(reth.rkey);
            headers.dma_len = u32::from_be_bytes(reth.dma_len);
        }
        if opcode.has(Extensions::ATOMIC_ETH) {
            let atomic: &AtomicEth = take(rest)?;
            headers.va = u64::from_be_bytes(atomic.va);
            headers.rkey = u32::from_be_bytes(atomic.rkey);
            headers.swap_add = u64::from_be_bytes(atomic.swap_add);
            headers.compare = u64::from_be_bytes(atomic.compare);
        }
        if opcode.has(Extensions::AETH) {
            let aeth: &Aeth = take(rest)?;
            headers.syndrome = Syndrome::from_byte(aeth.syndrome);
            headers.msn = aeth.msn.into();
        }
        if opcode.has(Extensions::ATOMIC_ACK_ETH) {
            headers.original = u64::from_be_bytes(*take::<AtomicAckEth>(rest)?);
        }
        if opcode.has(Extensions::IMM_OR_IETH) {
            headers.imm_or_rkey = u32::from_be_bytes(*take::<ImmDt>(rest)?);
        }
        if opcode.has(Extensions::CNP_RESERVED) {
            take::<CnpReserved>(rest)?;
        }
        Some(headers)
    }
}
