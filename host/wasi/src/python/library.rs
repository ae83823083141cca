//! Reads a shared library in the format of WebAssembly's dynamic linking convention.

use wasmparser::{
    ConstExpr, DataKind, Dylink0Subsection, ElementItems, Export, ExternalKind, FuncType, FunctionBody, Global, Import,
    KnownCustom, Parser, Payload, TypeRef,
};
use wasmtime::{Result, bail};

#[derive(Default)]
pub(super) struct Library<'a> {
    pub(super) memory_size: u32,
    pub(super) memory_alignment: u32,
    pub(super) types: Vec<FuncType>,
    pub(super) imports: Vec<Import<'a>>,
    /// Each function's type and code.
    pub(super) bodies: Vec<(u32, FunctionBody<'a>)>,
    pub(super) globals: Vec<Global<'a>>,
    /// An index here counts only what the library defines, and not what it imports.
    pub(super) exports: Vec<Export<'a>>,
    pub(super) start: Option<u32>,
    /// The functions from `__table_base` on.
    pub(super) table: Vec<u32>,
    pub(super) data: Vec<(ConstExpr<'a>, &'a [u8])>,
    /// The custom sections that say which component interfaces it uses.
    pub(super) component_types: Vec<(&'a str, &'a [u8])>,
}

impl<'a> Library<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let (mut library, mut signatures) = (Self { memory_alignment: 1, ..Self::default() }, Vec::new());
        for payload in Parser::new(0).parse_all(bytes) {
            match payload? {
                Payload::TypeSection(types) => library.types = all(types.into_iter_err_on_gc_types())?,
                Payload::ImportSection(imports) => library.imports = all(imports.into_imports())?,
                Payload::FunctionSection(functions) => signatures = all(functions)?,
                Payload::GlobalSection(globals) => library.globals = all(globals)?,
                Payload::ExportSection(exports) => library.exports = all(exports)?,
                Payload::StartSection { func, .. } => library.start = Some(func),
                Payload::CodeSectionEntry(body) => library.bodies.push((signatures[library.bodies.len()], body)),
                Payload::ElementSection(segments) => {
                    let [segment] = &all(segments)?[..] else { bail!("a library has several element segments") };
                    let ElementItems::Functions(functions) = &segment.items else { bail!("its table has expressions") };
                    library.table = all(functions.clone())?;
                }
                Payload::DataSection(segments) => {
                    for segment in all(segments)? {
                        let DataKind::Active { offset_expr, .. } = segment.kind else { bail!("it has passive data") };
                        library.data.push((offset_expr, segment.data));
                    }
                }
                Payload::CustomSection(section) if section.name().starts_with("component-type") => {
                    library.component_types.push((section.name(), section.data()));
                }
                Payload::CustomSection(section) => {
                    let KnownCustom::Dylink0(parts) = section.as_known() else { continue };
                    for part in parts {
                        if let Dylink0Subsection::MemInfo(needs) = part? {
                            library.memory_size = needs.memory_size;
                            library.memory_alignment = 1 << needs.memory_alignment;
                        }
                    }
                }
                _ => {}
            }
        }
        let count =
            |wanted: fn(TypeRef) -> bool| library.imports.iter().filter(|import| wanted(import.ty)).count() as u32;
        let (functions, globals) =
            (count(|ty| matches!(ty, TypeRef::Func(_))), count(|ty| matches!(ty, TypeRef::Global(_))));
        library.exports.retain_mut(|export| {
            let imported = if export.kind == ExternalKind::Func { functions } else { globals };
            export.index.checked_sub(imported).map(|defined| export.index = defined).is_some()
        });
        Ok(library)
    }

    pub(super) fn export(&self, name: &str, kind: ExternalKind) -> Option<u32> {
        self.exports.iter().find(|export| export.kind == kind && export.name == name).map(|export| export.index)
    }
}

fn all<T>(items: impl IntoIterator<Item = wasmparser::Result<T>>) -> wasmparser::Result<Vec<T>> {
    items.into_iter().collect()
}
