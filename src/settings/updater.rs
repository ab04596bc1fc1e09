//! How a table turns an add into new values.

use std::fmt;

use super::numbers::check_factor;
use crate::error::{Error, Result, require};
use crate::number::Dtype;

/// How a table turns an add into new values, for
/// [`TableBuilder::updater`](crate::TableBuilder::updater).
///
/// All but [`add`](Self::add) take the add as a gradient g, follow `torch.optim` with its defaults,
/// and need a table of floats. Their state is per element, and only the rows that an add names
/// change. A half-precision table keeps the state and a master copy of the weights in `f32`, so
/// that small steps add up.
///
/// A rate or another argument that is negative or not finite is `InvalidInput` when the table is opened.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Updater {
    pub(crate) rule: Rule,
    pub(crate) rate: f64,
}

/// Checkpoints store these variants and their fields by name, so none may be renamed.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Rule {
    #[default]
    Add,
    Sgd,
    Momentum(f64),
    Adagrad,
    Adam,
    /// It holds the weight decay.
    AdamW(f64),
    /// The updater's rate serves as FTRL's α.
    Ftrl {
        beta: f64,
        l1: f64,
        l2: f64,
    },
}

/// How an updater goes to another process. Users cannot serialise one, so this may change.
#[cfg(feature = "mpi")]
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(remote = "Updater")]
pub(super) struct Sent {
    rule: Rule,
    rate: f64,
}

impl Updater {
    /// The default: w += g.
    pub fn add() -> Self {
        Self::default()
    }

    /// w −= lr·g.
    pub fn sgd(learning_rate: f64) -> Self {
        Updater { rule: Rule::Sgd, rate: learning_rate }
    }

    /// v = m·v + g, then w −= lr·v. Multiverso's `momentum_sgd` is `momentum(1 − m, m)`.
    pub fn momentum(learning_rate: f64, momentum: f64) -> Self {
        Updater { rule: Rule::Momentum(momentum), rate: learning_rate }
    }

    /// G += g², then w −= lr·g / (√G + 10⁻¹⁰).
    pub fn adagrad(learning_rate: f64) -> Self {
        Updater { rule: Rule::Adagrad, rate: learning_rate }
    }

    /// Adam with β = 0.9 and 0.999 and ε = 10⁻⁸. Each row counts its own steps.
    pub fn adam(learning_rate: f64) -> Self {
        Updater { rule: Rule::Adam, rate: learning_rate }
    }

    /// `torch.optim.AdamW`: w −= lr·decay·w, then a step of [`adam`](Self::adam), on the rows that an
    /// add names.
    pub fn adamw(learning_rate: f64, weight_decay: f64) -> Self {
        Updater { rule: Rule::AdamW(weight_decay), rate: learning_rate }
    }

    /// FTRL-Proximal (McMahan and others, 2013, algorithm 1), whose `l1` keeps many weights at
    /// exactly 0. `alpha` is its learning rate, and must be above 0.
    pub fn ftrl(alpha: f64, beta: f64, l1: f64, l2: f64) -> Self {
        Updater { rule: Rule::Ftrl { beta, l1, l2 }, rate: alpha }
    }

    fn check_rate(&self, rate: f64) -> Result<f64> {
        let is_ftrl = matches!(self.rule, Rule::Ftrl { .. });
        require(rate != 0.0 || !is_ftrl, || "ftrl's alpha is 0; it must be above 0".into())?;
        check_factor("the learning rate", rate).map(|()| rate)
    }

    pub(super) fn check(&self, dtype: Dtype) -> Result<()> {
        require(self.rule == Rule::Add || dtype.is_float(), || {
            format!("the updater {self} needs floats, and the table holds {dtype}")
        })?;
        match self.rule {
            Rule::Momentum(momentum) => check_factor("the momentum", momentum)?,
            Rule::AdamW(decay) => check_factor("the weight decay", decay)?,
            Rule::Ftrl { beta, l1, l2 } => {
                check_factor("ftrl's beta", beta)?;
                check_factor("ftrl's l1", l1)?;
                check_factor("ftrl's l2", l2)?;
            }
            _ => {}
        }
        self.check_rate(self.rate).map(drop)
    }

    /// The rate for an add through a handle that may have one of its `own`.
    pub(crate) fn rate_or(&self, own: Option<f64>) -> Result<f64> {
        match own {
            None => Ok(self.rate),
            Some(_) if self.rule == Rule::Add => Err(Error::invalid(
                "the updater add takes no learning rate; open the table with Updater::sgd",
            )),
            Some(rate) => self.check_rate(rate),
        }
    }
}

impl fmt::Display for Updater {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = self.rate;
        match self.rule {
            Rule::Add => f.write_str("add"),
            Rule::Sgd => write!(f, "sgd({rate})"),
            Rule::Momentum(momentum) => write!(f, "momentum({rate}, {momentum})"),
            Rule::Adagrad => write!(f, "adagrad({rate})"),
            Rule::Adam => write!(f, "adam({rate})"),
            Rule::AdamW(decay) => write!(f, "adamw({rate}, {decay})"),
            Rule::Ftrl { beta, l1, l2 } => write!(f, "ftrl({rate}, {beta}, {l1}, {l2})"),
        }
    }
}
