//! Training one model on a cluster: the job, the classifier and the five strategies.

pub mod job;
mod part;
mod rounds;
pub mod scenario;
pub mod settings;
pub mod softmax;
pub mod strategy;
