//! A copy whose destination another processor will read.

/// Copies `src` to `dst` with stores that bypass the cache, where the processor has them.
///
/// # Panics
/// If their lengths differ.
#[inline]
pub fn copy_past_cache(dst: &mut [u8], src: &[u8]) {
    assert_eq!(dst.len(), src.len());
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the feature is there.
        return unsafe { stream(dst, src) };
    }
    dst.copy_from_slice(src);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn stream(dst: &mut [u8], src: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m256i>(dst);
    let (front, rest) = src.split_at(head.len());
    let (vectors, back) = rest.as_chunks::<32>();
    head.copy_from_slice(front);
    tail.copy_from_slice(back);
    for (to, from) in body.iter_mut().zip(vectors) {
        // SAFETY: `to` is an aligned vector, and the fence comes before any other access to it.
        unsafe { _mm256_stream_si256(to, bytemuck::cast(*from)) };
    }
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let source: Vec<u8> = (1..=200).collect();
        for (offset, len) in (0..33).flat_map(|offset| (0..200).map(move |len| (offset, len))) {
            let (mut copy, mut expected) = ([0; 256], [0; 256]);
            super::copy_past_cache(&mut copy[offset..][..len], &source[..len]);
            expected[offset..][..len].copy_from_slice(&source[..len]);
            assert_eq!(copy, expected);
        }
    }
}
