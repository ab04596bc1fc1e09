//! The system's allocator, watched. Memory that is asked for and never touched shows nowhere else.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LARGEST: AtomicUsize = AtomicUsize::new(0);
static REFUSED: AtomicUsize = AtomicUsize::new(0);

/// The largest request of any test so far.
pub fn largest() -> usize {
    LARGEST.load(Relaxed)
}

/// From now on, requests of just this size fail. It must be one that no other test asks for.
pub fn refuse(size: usize) {
    REFUSED.store(size, Relaxed);
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: every request fails or goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.fetch_max(layout.size(), Relaxed);
        if layout.size() == REFUSED.load(Relaxed) {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this pointer from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}
