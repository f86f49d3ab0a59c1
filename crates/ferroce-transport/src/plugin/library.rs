//! Loads a plug-in from its file.

use libloading::Library;

use super::{Entry, Reply, Request, Slice, Table, Text};
use crate::ParameterError;
use crate::parameters::Result;

#[derive(Clone, Copy)]
pub(crate) enum Role {
    CongestionControl,
    LoadBalancing,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::CongestionControl => "congestion_control",
            Self::LoadBalancing => "load_balancing",
        }
    }
}

/// The library stays loaded, since a QP may use it until the process ends.
fn open(path: &str) -> std::result::Result<&'static Library, String> {
    // SAFETY: it only reads the auxiliary vector.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return Err(format!("{path} is not loaded, because this program has more privileges than its user"));
    }
    // A bare name would be looked for among the system's libraries.
    let file = std::path::absolute(path).map_err(|error| format!("cannot tell where {path:?} is: {error}"))?;
    // SAFETY: naming a library is the user's word that its code may run here, as with LD_PRELOAD.
    let library = unsafe { Library::new(file) }.map_err(|error| format!("cannot load the plug-in: {error}"))?;
    Ok(Box::leak(Box::new(library)))
}

fn call(path: &str, roles: &[Role], given: &[(String, String)]) -> Result<Reply> {
    let library = open(path).map_err(ParameterError::general)?;
    let find = |role: Role, version: u8| {
        // SAFETY: the symbol's name, with its version, stands for this type. That of another version is never called.
        unsafe { library.get::<Entry>(format!("ferroce_{}_v{version}", role.name()).as_bytes()) }.ok()
    };
    let Some(entry) = roles.iter().find_map(|&role| find(role, 2)) else {
        let macros = Vec::from_iter(roles.iter().map(|role| format!("export_{}!", role.name()))).join(" or ");
        return Err(ParameterError::general(match find(Role::CongestionControl, 1) {
            Some(_) => format!("{path} was built against an older ferroce-transport; build it again"),
            None => format!("{path} is not a plug-in of this kind: it does not use ferroce::transport::{macros}"),
        }));
    };
    let pairs = Vec::from_iter(given.iter().map(|(key, value)| [key, value].map(|text| Text::new(text.as_bytes()))));
    Ok(entry(Request(Slice::new(&pairs))))
}

pub(crate) fn name(path: &str) -> Result<String> {
    Ok(call(path, &[Role::CongestionControl, Role::LoadBalancing], &[])?.name.text().into())
}

pub(crate) fn load(path: &str, role: Role, given: &[(String, String)]) -> Result<(String, &'static Table)> {
    let Reply { name, table, key, message } = call(path, &[role], given)?;
    let key = Some(key.text().to_owned()).filter(|key| !key.is_empty());
    Ok((name.text().into(), table.ok_or_else(|| ParameterError { key, message: message.text().into() })?))
}
