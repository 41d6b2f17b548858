//! Reads what each module defines, imports and names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Span, TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Ident, ImplItem, Item, Lit, Meta, Token, Type, UseTree};

/// The segments of a path. An absolute one starts with the name of a crate.
pub type Name = Vec<String>;

pub fn join(module: &[String], name: impl ToString) -> Name {
    [module, &[name.to_string()]].concat()
}

#[derive(Default)]
pub struct Module {
    pub items: BTreeSet<String>,
    /// Each name that a `use` gives, or "*", with its path as written.
    pub imports: Vec<(String, Name)>,
}

/// A path as the source has it, or ".method".
pub struct Mention {
    pub module: Name,
    pub file: PathBuf,
    pub line: usize,
    pub path: Name,
}

#[derive(Default)]
pub struct Tree {
    pub modules: BTreeMap<Name, Module>,
    pub mentions: Vec<Mention>,
    /// The items and imports that are `#[doc(hidden)]`, and such members as `[crate, "Type::member"]` and
    /// `[crate, ".method"]`.
    pub hidden: BTreeSet<Name>,
}

impl Tree {
    pub fn add_crate(&mut self, root: &Path, name: String, file: PathBuf) {
        let folder = file.parent().unwrap().to_owned();
        Reader { tree: self, root, module: vec![name], file, folder }.read_file();
    }
}

struct Reader<'a> {
    tree: &'a mut Tree,
    root: &'a Path,
    module: Name,
    file: PathBuf,
    /// Where the files of the module's children are.
    folder: PathBuf,
}

impl Reader<'_> {
    fn read_file(&mut self) {
        let file = self.file.display();
        let text = fs::read_to_string(self.root.join(&self.file)).unwrap_or_else(|error| panic!("{file}: {error}"));
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{file}: {error}"));
        if !is_test(&syntax.attrs) {
            self.read_items(&syntax.items);
        }
    }

    fn read_items(&mut self, items: &[Item]) {
        self.own();
        items.iter().for_each(|item| self.visit_item(item));
    }

    fn read_child(&mut self, child: &syn::ItemMod) {
        let folder = self.folder.join(child.ident.to_string());
        let paths = child.attrs.iter().flat_map(|attribute| paths(&attribute.meta));
        let mut places = Vec::from_iter(
            paths.map(|path| self.file.with_file_name(path)).map(|file| (file.with_file_name(""), file)),
        );
        if places.is_empty() {
            let file = match child.content {
                Some(_) => self.file.clone(),
                None if self.root.join(&folder).join("mod.rs").exists() => folder.join("mod.rs"),
                None => folder.with_extension("rs"),
            };
            places.push((folder, file));
        }
        for (folder, file) in places {
            let module = join(&self.module, &child.ident);
            let mut reader = Reader { tree: self.tree, root: self.root, module, file, folder };
            match &child.content {
                Some((_, items)) => reader.read_items(items),
                None => reader.read_file(),
            }
        }
    }

    fn read_use(&mut self, tree: &UseTree, prefix: &[String], hidden: bool) {
        let (last, name, span) = match tree {
            UseTree::Path(step) => return self.read_use(&step.tree, &join(prefix, &step.ident), hidden),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.read_use(tree, prefix, hidden)),
            UseTree::Name(used) => (Some(&used.ident), None, used.ident.span()),
            UseTree::Rename(used) => (Some(&used.ident), Some(used.rename.to_string()), used.ident.span()),
            UseTree::Glob(glob) => (None, Some("*".to_owned()), glob.star_token.span),
        };
        let path = last.filter(|&last| last != "self").map_or(prefix.to_vec(), |last| join(prefix, last));
        let name = name.or(path.last().cloned()).unwrap();
        self.tree.hidden.extend(hidden.then(|| join(&self.module, &name)));
        self.own().imports.push((name, path.clone()));
        self.mention(path, span);
    }

    /// Finds the paths and definitions in a macro, whose syntax is its own.
    fn read_tokens(&mut self, tokens: TokenStream, prefix: &[String]) {
        let (mut path, mut gap) = (Name::new(), String::new());
        for token in tokens {
            match token {
                TokenTree::Punct(mark) => gap.push(mark.as_char()),
                TokenTree::Ident(word) => {
                    let defines = ["fn", "struct", "enum", "trait", "type", "const", "static"];
                    if gap.is_empty() && path.last().is_some_and(|last| defines.contains(&last.as_str())) {
                        self.own().items.insert(word.to_string());
                    }
                    path = match gap.as_str() {
                        "::" => join(&path, &word),
                        "." => vec![format!(".{word}")],
                        _ => join(prefix, &word),
                    };
                    // What came before was only the start of this path.
                    self.tree.mentions.pop_if(|start| gap == "::" && start.path == path[..path.len() - 1]);
                    self.mention_inline(path.clone(), word.span());
                    gap.clear();
                }
                other => {
                    if let TokenTree::Group(group) = other {
                        self.read_tokens(group.stream(), if gap == "::" { &path } else { &[] });
                    }
                    (path, gap) = Default::default();
                }
            }
        }
    }

    fn own(&mut self) -> &mut Module {
        self.tree.modules.entry(self.module.clone()).or_default()
    }

    fn mention(&mut self, path: Name, span: Span) {
        let (module, file) = (self.module.clone(), self.file.clone());
        self.tree.mentions.push(Mention { module, file, line: span.start().line, path });
    }

    /// A lone word in lower case is most likely a variable.
    fn mention_inline(&mut self, path: Name, span: Span) {
        if path.len() > 1 || !path[0].starts_with(char::is_lowercase) {
            self.mention(path, span);
        }
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = head(item);
        if is_test(attributes) {
            return;
        }
        if let Some(name) = name {
            self.own().items.insert(name.to_string());
            self.tree.hidden.extend(is_hidden(attributes).then(|| join(&self.module, name)));
            if attributes.iter().any(|attribute| attribute.path().is_ident("macro_export")) && self.module.len() > 1 {
                let export = (name.to_string(), join(&self.module[1..], name));
                self.tree.modules.get_mut(&self.module[..1]).unwrap().imports.push(export);
            }
        }
        match item {
            Item::Mod(child) => self.read_child(child),
            Item::Use(import) => self.read_use(&import.tree, &[], is_hidden(attributes)),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_item_impl(&mut self, block: &syn::ItemImpl) {
        for member in &block.items {
            if let (ImplItem::Fn(function), Type::Path(owner)) = (member, &*block.self_ty)
                && is_hidden(&function.attrs)
            {
                let (owner, name) = (&owner.path.segments.last().unwrap().ident, &function.sig.ident);
                self.tree.hidden.insert(join(&self.module[..1], format!("{owner}::{name}")));
                self.tree.hidden.extend(function.sig.receiver().map(|_| join(&self.module[..1], format!(".{name}"))));
            }
        }
        visit::visit_item_impl(self, block);
    }

    fn visit_impl_item_fn(&mut self, function: &syn::ImplItemFn) {
        if !is_test(&function.attrs) {
            visit::visit_impl_item_fn(self, function);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let name = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        self.mention_inline(name, path.segments[0].ident.span());
        visit::visit_path(self, path);
    }

    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        self.mention(vec![format!(".{}", call.method)], call.method.span());
        visit::visit_expr_method_call(self, call);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.read_tokens(call.tokens.clone(), &[]);
    }

    /// `pub(in path)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn head(item: &Item) -> (&[Attribute], Option<&Ident>) {
    match item {
        Item::Const(syn::ItemConst { attrs, ident, .. })
        | Item::Enum(syn::ItemEnum { attrs, ident, .. })
        | Item::Fn(syn::ItemFn { attrs, sig: syn::Signature { ident, .. }, .. })
        | Item::Mod(syn::ItemMod { attrs, ident, .. })
        | Item::Static(syn::ItemStatic { attrs, ident, .. })
        | Item::Struct(syn::ItemStruct { attrs, ident, .. })
        | Item::Trait(syn::ItemTrait { attrs, ident, .. })
        | Item::Type(syn::ItemType { attrs, ident, .. })
        | Item::Union(syn::ItemUnion { attrs, ident, .. }) => (attrs, Some(ident)),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Impl(syn::ItemImpl { attrs, .. }) | Item::Use(syn::ItemUse { attrs, .. }) => (attrs, None),
        _ => (&[], None),
    }
}

/// The arguments of `meta`, if it is `outer(..)`.
fn arguments(meta: &Meta, outer: &str) -> Punctuated<Meta, Token![,]> {
    let list = meta.require_list().ok().filter(|list| list.path.is_ident(outer));
    list.and_then(|list| list.parse_args_with(Punctuated::parse_terminated).ok()).unwrap_or_default()
}

/// Whether `meta` is `outer(word)` or `outer(all(word, ..))`.
fn says(meta: &Meta, outer: &str, word: &str) -> bool {
    arguments(meta, outer).iter().any(|meta| meta.path().is_ident(word) || says(meta, "all", word))
}

fn is_test(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| says(&attribute.meta, "cfg", "test"))
}

fn is_hidden(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| says(&attribute.meta, "doc", "hidden"))
}

/// The files that `path` or `cfg_attr(.., path)` gives a module.
fn paths(meta: &Meta) -> Vec<String> {
    match meta {
        Meta::NameValue(pair) if pair.path.is_ident("path") => {
            let Expr::Lit(syn::ExprLit { lit: Lit::Str(file), .. }) = &pair.value else { return Vec::new() };
            vec![file.value()]
        }
        _ => arguments(meta, "cfg_attr").iter().flat_map(paths).collect(),
    }
}
