//! Training one model on a cluster: the job, the classifier and the five strategies.

pub mod args;
pub mod job;
pub mod network;
mod part;
mod rounds;
pub mod scenario;
pub mod softmax;
pub mod strategy;
pub mod trainer;
