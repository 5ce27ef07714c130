//! Serves the files in a route's folder. tower-http answers for a file once it has been found, with
//! its media type, ranges and conditions.

use std::{
    io,
    path::{Path, PathBuf},
};

use http::{
    Response, StatusCode,
    header::{ETAG, LAST_MODIFIED},
};
use http_body_util::BodyExt;
use percent_encoding::percent_decode_str;
use tower_http::services::{ServeFile, fs::ServeFileSystemResponseBody};

use super::{
    Proxy,
    body::Fault,
    headers::HeaderSink,
    own_reply::{self, Answer},
    request::Request,
};
use crate::{
    model::text::root_cause,
    os::{self, Folder},
};

const INDEX: &str = "index.html";
/// The one name with a leading dot that is served. RFC 8615 defines it for public files.
const WELL_KNOWN: &str = ".well-known";

enum Found {
    File(PathBuf),
    /// A folder with an index, named without its closing slash.
    Folder,
}

/// Returns the route's folder with its links resolved, or why it cannot be served.
pub fn root(project: &Folder, folder: &str) -> Result<PathBuf, String> {
    let root = project.root().join(folder).canonicalize();
    let root =
        root.map_err(|error| format!("cannot serve the folder {folder}: {}", root_cause(&error)))?;
    if !root.is_dir() {
        return Err(format!("cannot serve {folder}, which is not a folder"));
    }
    if project.root().starts_with(&root) || root.starts_with(project.resolve(project.state())) {
        return Err(format!(
            "the folder {folder} has trueup's own files; put the public ones in a folder of their own"
        ));
    }
    Ok(root)
}

fn is_hidden(path: &Path) -> bool {
    let names = path.iter().enumerate().filter(|&(at, name)| at > 0 || name != WELL_KNOWN);
    names.map(|(_, name)| name.as_encoded_bytes()).any(|name| name.starts_with(b"."))
}

/// Finds the file for a decoded path. A link is followed only to what could be asked for directly.
fn find(root: &Path, path: &str) -> Option<Found> {
    let relative = Path::new(path.trim_start_matches('/'));
    let resolve = |path: &Path| {
        let real = root.join(path).canonicalize().ok()?;
        (!is_hidden(path) && !is_hidden(real.strip_prefix(root).ok()?)).then_some(real)
    };
    let real = resolve(relative)?;
    if !real.is_dir() {
        return real.is_file().then_some(Found::File(real));
    }
    let index = resolve(&relative.join(INDEX)).filter(|index| index.is_file())?;
    Some(if path.ends_with('/') { Found::File(index) } else { Found::Folder })
}

/// `target` is the request's path within the folder, and its query.
pub async fn serve(proxy: &Proxy, request: &Request<'_>, folder: &str, target: &str) -> Answer {
    let not_found = || own_reply::text(StatusCode::NOT_FOUND, "not found");
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    // The route's own path, such as `/docs`, also needs its slash, for relative links to work.
    let path = if request.path().ends_with('/') { path } else { path.trim_end_matches('/') };
    let Ok(path) = percent_decode_str(path).decode_utf8().map(String::from) else {
        return not_found();
    };
    let (project, folder) = (proxy.folder(), folder.to_owned());
    let file = match os::blocking(move || root(&project, &folder).map(|it| find(&it, &path))).await
    {
        Ok(Some(Found::File(file))) if !proxy.certificates.is_key(&file) => file,
        Ok(Some(Found::Folder)) => {
            return own_reply::redirect(request.method, &format!("{}/{query}", request.path()));
        }
        Ok(_) => return not_found(),
        Err(_) => {
            return own_reply::text(
                StatusCode::SERVICE_UNAVAILABLE,
                "the route's folder cannot be served",
            );
        }
    };
    match answer_for(request, &file).await {
        Ok(mut answer) => {
            answer.headers_mut().add("X-Content-Type-Options", "nosniff");
            answer.map(|body| body.map_err(|_| Fault::Sender).boxed_unsync())
        }
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied
            ) =>
        {
            not_found()
        }
        Err(_) => own_reply::text(StatusCode::INTERNAL_SERVER_ERROR, "the file cannot be read"),
    }
}

/// Sends the whole file in place of several ranges, and in place of a range of an earlier version.
async fn answer_for(
    request: &Request<'_>,
    file: &Path,
) -> io::Result<Response<ServeFileSystemResponseBody>> {
    let ask = |keeps_range: bool| {
        let mut asked = http::Request::new(());
        *asked.method_mut() = request.method.parse().unwrap_or_default();
        request.headers.write_end_to_end(asked.headers_mut(), |name| {
            keeps_range || !name.eq_ignore_ascii_case("range")
        });
        ServeFile::new(file).try_call(asked)
    };
    let answer = ask(request.headers.items("range").count() == 1).await?;
    let is_current = |version| {
        [ETAG, LAST_MODIFIED]
            .iter()
            .any(|it| answer.headers().get(it).is_some_and(|own| own == version))
    };
    if request.headers.values("if-range").all(is_current) { Ok(answer) } else { ask(false).await }
}
