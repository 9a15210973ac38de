//! Reads what a step has done from its markers and prepared branches, and changes neither.

use assent_protocol::{Mode, Phase};

use crate::{
    Attempt, Database, Error,
    marker::{EMPTY_OUTPUT, Marker},
    marker_codec::MarkerState,
    step_error::{build_refusal, classify_as_setup_error},
};

impl Attempt {
    /// Returns the output of this phase, or `None` if it has not taken effect. Fails with
    /// `MARKER_MISSING` if the absence of a marker proves nothing.
    pub async fn resolve_output(&self, database: &Database) -> Result<Option<String>, Error> {
        let output = match self.read_output(database).await {
            Err(error)
                if error.is_missing_table() && self.output.is_none() && !self.is_in_doubt =>
            {
                Ok(None)
            }
            Err(error) if error.is_missing_table() => Err(self.refuse_missing_marker(database)),
            other => other,
        };
        output.map_err(|error| classify_as_setup_error(database, error))
    }

    /// Implements [`Self::resolve_output`], without its handling of a missing table.
    async fn read_output(&self, database: &Database) -> Result<Option<String>, Error> {
        if self.phase == Phase::Prepare && self.mode != Mode::TwoPhase {
            return Ok(None);
        }
        // Branches come first: one that commits between the two reads is then still found.
        if self.mode == Mode::TwoPhase {
            for (_, marker_state) in self.list_branches(database).await? {
                return match (marker_state, self.phase) {
                    (MarkerState::Foreign, _) => continue,
                    (_, Phase::Commit | Phase::Compensate) => Ok(None),
                    (MarkerState::Applied(output), _) => Ok(Some(output)),
                    _ => self.output.clone().map(Some).ok_or_else(|| {
                        build_refusal(
                            "the step's branch is prepared, but release 0.1.0 left its output \
                             unreadable until it commits",
                        )
                    }),
                };
            }
        }
        let connection = &mut database.pool.acquire_reserved().await?;
        let (marker, marker_state) =
            match (Marker::Action.read(connection, &self.step).await?, self.phase) {
                (MarkerState::Absent | MarkerState::Foreign, _) => {
                    let coverage_start =
                        database.coverage.read_start(connection, &self.step.codec).await?;
                    let is_covered =
                        coverage_start.map_or(!self.is_in_doubt, |start| start <= self.created_at);
                    return match self.output.is_none() && is_covered {
                        true => Ok(None),
                        false => Err(self.refuse_missing_marker(database)),
                    };
                }
                // A rollback leaves only the row that blocks the prepare.
                (MarkerState::Blocked, Phase::Compensate) if self.mode == Mode::TwoPhase => {
                    (Marker::Action, MarkerState::Applied(EMPTY_OUTPUT.into()))
                }
                (_, Phase::Compensate) => {
                    (Marker::Undo, Marker::Undo.read(connection, &self.step).await?)
                }
                (marker_state, _) => (Marker::Action, marker_state),
            };
        let MarkerState::Applied(output) = marker_state else { return Ok(None) };
        marker.flush(connection, &self.step).await.map(|()| Some(output))
    }
}
