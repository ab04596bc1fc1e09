//! Checking the pointers and sizes that come from C, and copying to and from the caller's memory.

use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};

/// A C function of one pointer, or null.
pub type Callback = Option<unsafe extern "C" fn(*mut c_void)>;

/// A size or an index, which C passes in a type that can hold other values too.
pub fn unsigned<N: TryInto<usize> + Display + Copy>(name: &str, value: N) -> Result<usize> {
    value.try_into().ok().with_context(|| format!("{name} is {value}; it must be 0 or more"))
}

/// The caller's memory for `len` values, which need not be initialised until it is read.
pub struct CSlice<T> {
    start: *mut T,
    len: usize,
}

impl<T: Copy> CSlice<T> {
    /// # Safety
    /// While the slice lives, `start` must be null or valid for the reads and writes made through
    /// it.
    pub unsafe fn new(name: &str, start: *const T, len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(CSlice { start: ptr::dangling_mut(), len });
        }
        ensure!(!start.is_null(), "{name} is a null pointer");
        ensure!(start.is_aligned(), "{name} is not aligned to {} bytes", align_of::<T>());
        let most = isize::MAX as usize / size_of::<T>();
        ensure!(len <= most, "{name} cannot have {len} elements: no memory is so large");
        Ok(CSlice { start: start.cast_mut(), len })
    }

    pub fn read(&self) -> Result<Vec<T>> {
        // A size from C may be more than there is memory for.
        let mut values = Vec::new();
        let refused = || format!("there is no memory for a copy of {} elements", self.len);
        values.try_reserve_exact(self.len).with_context(refused)?;
        // SAFETY: `new` checked the pointer and the length, and its caller vouches for the memory.
        values.extend_from_slice(unsafe { slice::from_raw_parts(self.start, self.len) });
        Ok(values)
    }

    /// Copies `values` to the start of the slice.
    pub fn write(&self, values: &[T]) {
        assert!(values.len() <= self.len, "a result is larger than the caller's buffer");
        // SAFETY: as in `read`; `values` is the library's own memory, so the two do not overlap.
        unsafe { ptr::copy_nonoverlapping(values.as_ptr(), self.start, values.len()) }
    }
}

/// The bytes of a C string.
///
/// # Safety
/// `start` must be null or point to a string that ends in NUL.
pub unsafe fn c_string(name: &str, start: *const c_char) -> Result<Vec<u8>> {
    // SAFETY: a string has at least its NUL, and is read only once it is known not to be null.
    unsafe {
        CSlice::new(name, start, 1)?;
        Ok(CStr::from_ptr(start).to_bytes().to_vec())
    }
}
