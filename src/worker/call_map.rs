//! A map by call id that holds one entry in place.
//!
//! A trainer mostly has one call under way at a time. With thousands of workers, a table of its own
//! on the heap for that one entry would be a cache miss at every step.

use rustc_hash::FxHashMap;

use crate::protocol::CallId;

pub(super) struct CallMap<T> {
    one: Option<(CallId, T)>,
    others: FxHashMap<CallId, T>,
}

impl<T> Default for CallMap<T> {
    fn default() -> Self {
        CallMap { one: None, others: FxHashMap::default() }
    }
}

impl<T> CallMap<T> {
    /// The map must not have `id` yet.
    #[inline]
    pub fn insert(&mut self, id: CallId, value: T) -> &mut T {
        debug_assert!(self.get(id).is_none(), "call {id} is there already");
        match &mut self.one {
            free @ None => &mut free.insert((id, value)).1,
            Some(_) => self.others.entry(id).or_insert(value),
        }
    }

    #[inline]
    pub fn get(&mut self, id: CallId) -> Option<&mut T> {
        match &mut self.one {
            Some((own, value)) if *own == id => Some(value),
            _ => self.others.get_mut(&id),
        }
    }

    #[inline]
    pub fn remove(&mut self, id: CallId) -> Option<T> {
        let one = self.one.take_if(|(own, _)| *own == id);
        one.map(|(_, value)| value).or_else(|| self.others.remove(&id))
    }

    pub fn is_empty(&self) -> bool {
        self.one.is_none() && self.others.is_empty()
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (CallId, &T)> {
        let one = self.one.iter().map(|(id, value)| (*id, value));
        one.chain(self.others.iter().map(|(id, value)| (*id, value)))
    }
}
