//! The fields of a `config.json`, each checked as it is read.

use serde_json::Value;

use crate::plan::limits::MAX_LENGTH;
use crate::{Error, Result};

/// A name with dots reaches into nested objects. A `null` counts as missing.
pub struct Fields(pub Value);

impl Fields {
    pub fn count(&self, name: &str, most: usize) -> Result<Option<usize>> {
        self.whole(name, 1, most)
    }

    pub fn whole(&self, name: &str, least: usize, most: usize) -> Result<Option<usize>> {
        self.checked(name, &format!("a whole number from {least} to {most}"), |value| {
            let range = least as f64..=most as f64;
            let is_whole = |number: &f64| number.fract() == 0.0 && range.contains(number);
            value.as_f64().filter(is_whole).map(|number| number as usize)
        })
    }

    pub fn or(&self, name: &str, default: usize) -> Result<usize> {
        Ok(self.count(name, MAX_LENGTH)?.unwrap_or(default))
    }

    /// As in transformers, the default is for a missing field, and a `null` means that there is none.
    pub fn optional(
        &self,
        name: &str,
        most: usize,
        default: Option<usize>,
    ) -> Result<Option<usize>> {
        if self.0.get(name).is_none() { Ok(default) } else { self.count(name, most) }
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.checked(name, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    pub fn list<T>(
        &self,
        name: &str,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let items = |value: &Value| value.as_array()?.iter().map(&convert).collect();
        self.checked(name, &format!("a list of {expected}"), items)
    }

    pub fn checked<T>(
        &self,
        name: &str,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let why = || format!("its {name} is {:.60}; it must be {expected}", value.to_string());
        convert(value).map(Some).ok_or_else(|| Error::invalid(why()))
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        name.split('.').try_fold(&self.0, Value::get).filter(|value| !value.is_null())
    }
}
