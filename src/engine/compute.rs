//! The threads on which trainers' `compute` runs, apart from the kernels' so as not to hold up a table.
//!
//! They are not rayon's. One of those that waited for a kernel would start another worker's job in the
//! middle of its own, and block for ever on a lock that the two share.

use std::sync::{Arc, LazyLock, mpsc};
use std::thread;

use parking_lot::Mutex;

use super::{STACK_BYTES, cores};

type Task = Box<dyn FnOnce() + Send>;

static QUEUE: LazyLock<mpsc::Sender<Task>> = LazyLock::new(|| {
    let (queue, tasks) = mpsc::channel::<Task>();
    let tasks = Arc::new(Mutex::new(tasks));
    for index in 0..cores() {
        let tasks = tasks.clone();
        let serve = move || std::iter::from_fn(|| tasks.lock().recv().ok()).for_each(|task| task());
        let thread = thread::Builder::new().name(format!("trainyard-compute-{index}"));
        thread.stack_size(STACK_BYTES).spawn(serve).expect("the system refused to start a thread");
    }
    queue
});

/// `task` must not panic.
pub(super) fn spawn(task: impl FnOnce() + Send + 'static) {
    QUEUE.send(Box::new(task)).expect("the threads last as long as the process");
}
