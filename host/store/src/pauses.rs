//! The participants that an operator has paused.

use crate::{error::Result, pool::Pools};

/// The operations on `assent_pauses`, from [`Store::pauses`](crate::Store::pauses).
#[derive(Clone, Copy)]
pub struct Pauses<'a> {
    pub(crate) pools: &'a Pools,
}

impl Pauses<'_> {
    /// The names of the paused participants, sorted.
    pub async fn list_participants(self) -> Result<Vec<String>> {
        let sql = "SELECT participant FROM assent_pauses ORDER BY participant";
        Ok(self.pools.readers.query_rows(sql, &[]).await?.into_iter().map(|(name,)| name).collect())
    }

    /// Records whether `participant` is paused. Idempotent.
    pub async fn set_paused(self, participant: &str, is_paused: bool) -> Result<()> {
        let mut connection = self.pools.maintenance.get().await?;
        let name = [participant.into()];
        if is_paused {
            connection.insert_if_absent("assent_pauses", &["participant"], &name).await?;
        } else {
            connection.execute("DELETE FROM assent_pauses WHERE participant = ?", &name).await?;
        }
        Ok(())
    }
}
