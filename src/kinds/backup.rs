//! Backs up content that trueup did not write before overwriting or deleting it.

use crate::{
    engine::Call,
    model::{Address, text::root_cause},
    os::{self, Folder, clock, files},
};

/// Durably saves a copy of `content` with secrets masked, and adds its path to the operation's
/// summary.
pub async fn keep(
    folder: &Folder,
    address: &Address,
    content: Vec<u8>,
    call: &Call<'_>,
) -> Result<(), String> {
    let masked = call.mask.bytes(&content);
    let path = folder.backups().join(format!("{}-{address}", clock::file_stamp()));
    let name = path.strip_prefix(folder.root()).unwrap_or(&path).display().to_string();
    os::blocking(move || files::write_durably(&path, &masked, Some(0o600)))
        .await
        .map_err(|error| format!("cannot save a backup to {name}: {}", root_cause(&error)))?;
    call.warn(format!("contained text that trueup did not write; a backup is in {name}"));
    Ok(())
}
