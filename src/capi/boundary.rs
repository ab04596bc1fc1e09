//! What crosses between C and Rust: checked pointers and sizes come in, and no panic goes out.

use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use super::Result;

/// A C function of one pointer, or null.
pub type Callback = Option<unsafe extern "C" fn(*mut c_void)>;

/// Runs the body of the exported `function`, and ends the process if it fails.
pub fn guard<T>(function: &str, body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => value,
        Ok(Err(cause)) => fail(format_args!("{function}: {cause}")),
        Err(_) => fail(format_args!("{function}: the library panicked")),
    }
}

/// Prints the cause and exits with status 1. Of several threads that fail at once, one is heard.
///
/// Exit handlers are skipped: they would wait for other workers, and destroy what other threads
/// use.
fn fail(cause: impl Display) -> ! {
    let mut stderr = io::stderr().lock();
    let _ = stderr.write_all(format!("trainyard: {cause}\n").as_bytes());
    // SAFETY: a null stream stands for all streams, and `_exit` has no preconditions.
    unsafe {
        libc::fflush(ptr::null_mut());
        libc::_exit(1)
    }
}

/// A size or an index, which C passes in a type that can hold other values too.
pub fn unsigned<N: TryInto<usize> + Display + Copy>(name: &str, value: N) -> Result<usize> {
    value.try_into().map_err(|_| format!("{name} is {value}; it must be 0 or more").into())
}

/// The caller's memory for `len` values, which need not be initialised until it is read.
pub struct Region<T> {
    start: *mut T,
    len: usize,
}

impl<T: Copy> Region<T> {
    /// # Safety
    /// While the region lives, `start` must be null or valid for the reads and writes made through
    /// it.
    pub unsafe fn new(name: &str, start: *const T, len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Region { start: ptr::dangling_mut(), len });
        }
        if start.is_null() {
            return Err(format!("{name} is a null pointer").into());
        }
        if !start.is_aligned() {
            return Err(format!("{name} is not aligned to {} bytes", align_of::<T>()).into());
        }
        if len > isize::MAX as usize / size_of::<T>() {
            return Err(format!("{name} cannot have {len} elements: no memory is so large").into());
        }
        Ok(Region { start: start.cast_mut(), len })
    }

    pub fn read(&self) -> Result<Vec<T>> {
        let mut values = self.room()?;
        // SAFETY: `new` checked the pointer and the length, and its caller vouches for the memory.
        values.extend_from_slice(unsafe { slice::from_raw_parts(self.start, self.len) });
        Ok(values)
    }

    /// As many copies of `value` as the region has room for.
    pub fn filled(&self, value: T) -> Result<Vec<T>> {
        let mut values = self.room()?;
        values.resize(self.len, value);
        Ok(values)
    }

    /// Copies `values` to the start of the region.
    pub fn write(&self, values: &[T]) {
        assert!(values.len() <= self.len, "a result is larger than the caller's buffer");
        // SAFETY: as in `read`; `values` is the library's own memory, so the two do not overlap.
        unsafe { ptr::copy_nonoverlapping(values.as_ptr(), self.start, values.len()) }
    }

    fn room(&self) -> Result<Vec<T>> {
        let mut values = Vec::new();
        let refused = |_| format!("there is no memory for a copy of {} elements", self.len);
        values.try_reserve_exact(self.len).map_err(refused)?;
        Ok(values)
    }
}

/// The bytes of a C string.
///
/// # Safety
/// `start` must be null or point to a string that ends in NUL.
pub unsafe fn text(name: &str, start: *const c_char) -> Result<Vec<u8>> {
    // SAFETY: a string has at least its NUL, and is read only once it is known not to be null.
    unsafe {
        Region::new(name, start, 1)?;
        Ok(CStr::from_ptr(start).to_bytes().to_vec())
    }
}
