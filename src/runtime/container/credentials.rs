//! The registry credentials that `docker login` or `podman login` has stored.

use bollard::auth::DockerCredentials;
use docker_credential::{CredentialRetrievalError as Error, DockerCredential};

use crate::os;

/// The name under which Docker Hub's credentials are stored.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

/// Returns the registry that an image's name starts with.
pub fn registry_of(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) => DOCKER_HUB,
        Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => first,
        _ => DOCKER_HUB,
    }
}

/// The error says why stored credentials could not be read. A public image needs none.
pub async fn of(image: &str) -> Result<Option<DockerCredentials>, String> {
    let registry = registry_of(image).to_owned();
    let serveraddress = Some(registry.clone());
    let found = os::blocking(move || {
        docker_credential::get_credential(&registry)
            .or_else(|error| docker_credential::get_podman_credential(&registry).or(Err(error)))
    });
    let base = DockerCredentials { serveraddress, ..Default::default() };
    match found.await {
        Ok(DockerCredential::UsernamePassword(name, password)) => {
            Ok(Some(DockerCredentials { username: Some(name), password: Some(password), ..base }))
        }
        Ok(DockerCredential::IdentityToken(token)) => {
            Ok(Some(DockerCredentials { identitytoken: Some(token), ..base }))
        }
        Err(Error::NoCredentialConfigured | Error::ConfigNotFound) => Ok(None),
        // A helper's own output could have a secret in it.
        Err(Error::HelperFailure { helper, .. }) => Err(format!("{helper} gave no credentials")),
        Err(error) => Err(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_looked_up_for_the_registry_that_the_engine_will_ask() {
        for (image, registry) in [
            ("postgres:17", DOCKER_HUB),
            ("grafana/loki", DOCKER_HUB),
            ("docker.io/library/redis", DOCKER_HUB),
            ("ghcr.io/shop/web:1", "ghcr.io"),
            ("localhost/web", "localhost"),
            ("127.0.0.1:5000/web@sha256:ab", "127.0.0.1:5000"),
        ] {
            assert_eq!(registry_of(image), registry);
        }
    }
}
