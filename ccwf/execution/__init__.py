"""Running a job's training code: a `Call` goes in, and an `Outcome` comes out."""
