//! Runs a loop in the widest vector instructions that the CPU has.
//!
//! A loop is written once, as scalar code in a fixed order. The compiler neither reorders
//! float arithmetic nor fuses a multiplication with an addition, so every width gives the same
//! bits.

use std::array;

use half::f16;

use crate::number::{Arithmetic, Element, Number};

/// Calls `body`, compiled once per instruction set. Mark the closure `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(test)]
    if USE_BASELINE.get() {
        return baseline(body);
    }
    // A debug build makes no vector code, so the copies would only slow the compiler down.
    #[cfg(all(target_arch = "x86_64", any(test, not(debug_assertions))))]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,f16c")]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        if is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
        {
            // SAFETY: the CPU has all four.
            return unsafe { with_avx512(body) };
        } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            // SAFETY: the CPU has both.
            return unsafe { with_avx2(body) };
        }
    }
    baseline(body)
}

/// Calls `body` with only the instructions that every CPU of the target has. It is not
/// inlined, so that the callers of `vectorized` stay small.
#[inline(never)]
fn baseline<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[cfg(test)]
thread_local! {
    /// Makes `vectorized` use the baseline instructions on this thread, to compare results with.
    pub(super) static USE_BASELINE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// A loop over a long slice cuts it into this many streams, and takes a strip from each in turn.
/// The CPU prefetches each stream separately, so several get more bandwidth than one.
pub(crate) const STREAMS: usize = 4;
/// A loop takes this many elements from one stream before it turns to the next.
pub(super) const STRIP: usize = 64;

/// Sets `target[i]` to `rule(target[i], source[i])`, as far as the shorter slice goes.
#[inline]
pub(crate) fn combine<T: Copy, S: Copy>(target: &mut [T], source: &[S], rule: impl Fn(T, S) -> T) {
    vectorized(
        #[inline(always)]
        || combine_inline(target, source, rule),
    );
}

/// [`combine`] for slices that are likely to come from main memory.
#[inline]
pub(crate) fn combine_long<T: Copy, S: Copy>(
    target: &mut [T],
    source: &[S],
    rule: impl Fn(T, S) -> T,
) {
    let len = target.len().min(source.len()) / (STREAMS * STRIP) * STRIP;
    let (streamed, rest) = target.split_at_mut(STREAMS * len);
    if len > 0 {
        combine_streams(streamed, len, 0, array::from_fn(|i| &source[i * len..][..len]), &rule);
    }
    combine(rest, &source[STREAMS * len..], rule);
}

/// Combines `source` into each row of `target`, a row-major matrix with `source.len()` columns.
#[inline]
pub(crate) fn combine_rows<T: Copy, S: Copy>(
    target: &mut [T],
    source: &[S],
    rule: impl Fn(T, S) -> T,
) {
    let stride = target.len() / source.len() / STREAMS * source.len();
    let (streamed, rest) = target.split_at_mut(STREAMS * stride);
    for start in (0..stride).step_by(source.len()) {
        combine_streams(streamed, stride, start, [source; STREAMS], &rule);
    }
    for row in rest.chunks_mut(source.len()) {
        combine_long(row, source, &rule);
    }
}

/// Combines each `sources[i]` into `target` from the index `start + i * stride` on. The sources are
/// equally long.
fn combine_streams<T: Copy, S: Copy>(
    target: &mut [T],
    stride: usize,
    start: usize,
    sources: [&[S]; STREAMS],
    rule: &impl Fn(T, S) -> T,
) {
    let whole = sources[0].len() / STRIP * STRIP;
    vectorized(
        #[inline(always)]
        move || {
            for from in (0..whole).step_by(STRIP) {
                for (stream, source) in sources.iter().enumerate() {
                    let strip = &mut target[stream * stride + start + from..][..STRIP];
                    combine_inline(strip, &source[from..][..STRIP], rule);
                }
            }
            for (stream, source) in sources.iter().enumerate() {
                let rest = &mut target[stream * stride + start + whole..];
                combine_inline(rest, &source[whole..], rule);
            }
        },
    );
}

/// Whether `cells` holds no NaN and no infinity.
#[inline]
pub(crate) fn are_finite<E: Number>(cells: &[E]) -> bool {
    if cells.len() < STRIP {
        return are_finite_inline(cells);
    }
    vectorized(
        #[inline(always)]
        || are_finite_inline(cells),
    )
}

/// A loop that could end early would not become vector code.
#[inline(always)]
pub(super) fn are_finite_inline<E: Number>(cells: &[E]) -> bool {
    let mut are_finite = true;
    for cell in cells {
        are_finite &= !cell.to_wide().is_nan_or_infinite();
    }
    are_finite
}

/// [`combine`] without its own choice of instructions, for code already inside [`vectorized`].
#[inline(always)]
pub(super) fn combine_inline<T: Copy, S: Copy>(
    target: &mut [T],
    source: &[S],
    rule: impl Fn(T, S) -> T,
) {
    for (t, &s) in target.iter_mut().zip(source) {
        *t = rule(*t, s);
    }
}

/// Widens `f16`s, with the F16C instructions if the CPU has them. Either way it is exact.
#[derive(Clone, Copy, Debug)]
pub struct F16Widener {
    #[cfg(target_arch = "x86_64")]
    has_f16c: bool,
}

impl F16Widener {
    pub(crate) fn detect() -> F16Widener {
        F16Widener {
            #[cfg(target_arch = "x86_64")]
            has_f16c: is_x86_feature_detected!("f16c"),
        }
    }

    #[inline(always)]
    pub(crate) fn widen<const N: usize>(self, cells: &[f16; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        #[cfg(target_arch = "x86_64")]
        if self.has_f16c && N.is_multiple_of(8) {
            use std::arch::x86_64::_mm256_cvtph_ps;
            let eights = wide.as_chunks_mut::<8>().0.iter_mut();
            for (wide, &cells) in eights.zip(cells.as_chunks::<8>().0) {
                // SAFETY: the CPU has F16C.
                *wide = bytemuck::cast(unsafe { _mm256_cvtph_ps(bytemuck::cast(cells)) });
            }
            return wide;
        }
        combine_inline(&mut wide, cells, |_, cell| cell.to_wide());
        wide
    }
}

/// Prefetches the first cache lines of `cells`, which are about to be used.
#[inline(always)]
pub(crate) fn prefetch<T>(cells: &[T]) {
    // The cells may start in the middle of a cache line, and so reach into one more.
    prefetch_bytes(cells.as_ptr().cast(), size_of_val(cells).min(512) + 63);
}

/// Prefetches `value`, or the first kilobytes of a large one.
#[inline(always)]
pub(crate) fn prefetch_whole<T: ?Sized>(value: &T) {
    prefetch_bytes(std::ptr::from_ref(value).cast(), size_of_val(value).min(2048));
}

/// [`prefetch_whole`] for a value that another core may have written, and this one is about to write.
/// A read would only share its cache lines, and the write would then have to wait for that core again.
#[inline(always)]
pub(crate) fn prefetch_to_write<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of::<T>().min(2048)).step_by(64) {
        let line = std::ptr::from_ref(value).cast::<u8>().wrapping_add(offset);
        // SAFETY: it is a hint that cannot fault, and an x86-64 without it does nothing.
        unsafe { std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly)) }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Prefetches a range as long as `cells` that starts `bytes` after their start. The range may lie
/// outside the allocation, since a prefetch cannot fault.
#[inline(always)]
pub(crate) fn prefetch_ahead<T>(cells: &[T], bytes: usize) {
    prefetch_bytes(cells.as_ptr().cast::<i8>().wrapping_add(bytes), size_of_val(cells));
}

#[inline(always)]
fn prefetch_bytes(start: *const i8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..bytes).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has SSE, and a prefetch is a hint that cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(offset)) }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, bytes);
}
