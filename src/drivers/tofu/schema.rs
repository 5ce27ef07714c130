//! The attributes of a resource type, a data source or a provider's configuration.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use super::{
    value::{Type, Value},
    wire::{self, Protocol},
};

pub struct Schema {
    /// The version of the stored state's layout.
    pub version: i64,
    pub block: Block,
    /// The type of a whole configuration or state.
    pub of: Type,
}

#[derive(Default)]
pub struct Block {
    pub attributes: BTreeMap<String, Attribute>,
    pub description: String,
}

/// An attribute, or a nested block.
#[expect(clippy::struct_excessive_bools, reason = "each is a flag in the protocol")]
pub struct Attribute {
    pub of: Type,
    pub nested: Option<Nested>,
    pub description: String,
    pub required: bool,
    pub optional: bool,
    /// The provider sets it, unless it is optional and the configuration has it.
    pub computed: bool,
    pub sensitive: bool,
    /// It is sent to the provider, but is in no state.
    pub write_only: bool,
    pub deprecated: bool,
}

/// The attributes inside an attribute or a block.
pub struct Nested {
    pub block: Block,
    pub nesting: Nesting,
    /// A block is empty where an attribute would be null.
    pub is_block: bool,
    pub least: u64,
    /// Zero means no limit.
    pub most: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nesting {
    Single,
    List,
    Set,
    Map,
    /// Like `Single`, but never null.
    Group,
}

impl Schema {
    pub(super) fn decode(encoded: Bytes, protocol: Protocol) -> Option<Self> {
        let wire::Schema { version, block } = Message::decode(encoded).ok()?;
        let block = Block::decode(block.unwrap_or_default(), protocol)?;
        Some(Self { version, of: block.object_type(), block })
    }

    /// Whether the older SDK implements the type. It cannot tell an empty value from a missing one.
    /// Only a plan says so outright, but that SDK also makes every `id` optional.
    pub fn looks_legacy(&self) -> bool {
        self.block.attributes.get("id").is_some_and(|id| id.optional && id.computed)
    }
}

impl Block {
    fn decode(block: wire::Block, protocol: Protocol) -> Option<Self> {
        let own = block.attributes.into_iter().map(|it| Attribute::decode(it, protocol));
        let nested = block.nested.into_iter().map(|it| Attribute::of_block(it, protocol));
        let attributes = own.chain(nested).collect::<Option<_>>()?;
        Some(Self { attributes, description: block.description })
    }

    fn object_type(&self) -> Type {
        Type::Object(
            self.attributes.iter().map(|(name, it)| (name.clone(), it.of.clone())).collect(),
        )
    }

    /// Returns the value of a block in which nothing is set.
    pub fn empty(&self) -> Value {
        Value::Map(self.attributes.iter().map(|(name, it)| (name.clone(), it.unset())).collect())
    }

    /// Replaces null blocks, which the older SDK returns, with empty ones.
    pub fn fill_blocks(&self, object: &mut Value) {
        let Value::Map(members) = object else { return };
        for (name, value) in members {
            let Some(attribute) = self.attributes.get(name) else { continue };
            if *value == Value::Null {
                *value = attribute.unset();
            } else if let Some(nested) = attribute.nested.as_ref().filter(|it| it.is_block) {
                *value = nested.map(&attribute.of, std::mem::take(value), |mut object| {
                    nested.block.fill_blocks(&mut object);
                    object
                });
            }
        }
    }
}

impl Attribute {
    fn decode(encoded: Bytes, protocol: Protocol) -> Option<(String, Self)> {
        let (nested, write_only) = match protocol {
            Protocol::Five => (None, wire::Attribute5::decode(encoded.clone()).ok()?.write_only),
            Protocol::Six => {
                let own = wire::Attribute6::decode(encoded.clone()).ok()?;
                (own.nested, own.write_only)
            }
        };
        let wire::Attribute {
            name,
            type_json,
            description,
            required,
            optional,
            computed,
            sensitive,
            deprecated,
        } = Message::decode(encoded).ok()?;
        let (of, nested) = match nested {
            Some(wire::NestedAttributes { attributes, nesting }) => {
                let block =
                    Block::decode(wire::Block { attributes, ..Default::default() }, protocol)?;
                let nesting = Nesting::decode(nesting)?;
                let nested = Nested { block, nesting, is_block: false, least: 0, most: 0 };
                (nested.whole_type(), Some(nested))
            }
            None => (Type::from_json(&serde_json::from_slice(&type_json).ok()?)?, None),
        };
        let attribute = Self {
            of,
            nested,
            description,
            required,
            optional,
            computed,
            sensitive,
            write_only,
            deprecated,
        };
        Some((name, attribute))
    }

    fn of_block(nested: wire::NestedBlock, protocol: Protocol) -> Option<(String, Self)> {
        let wire::NestedBlock { name, block, nesting, least, most } = nested;
        let block = block.unwrap_or_default();
        let (deprecated, block) = (block.deprecated, Block::decode(block, protocol)?);
        let nested =
            Nested { block, nesting: Nesting::decode(nesting)?, is_block: true, least, most };
        let attribute = Self {
            of: nested.whole_type(),
            description: nested.block.description.clone(),
            nested: Some(nested),
            required: least > 0,
            optional: least == 0,
            computed: false,
            sensitive: false,
            write_only: false,
            deprecated,
        };
        Some((name, attribute))
    }

    pub fn is_settable(&self) -> bool {
        self.required || self.optional
    }

    pub fn is_secret(&self) -> bool {
        self.sensitive || self.write_only
    }

    /// Returns the value that a configuration has if it does not set this.
    pub fn unset(&self) -> Value {
        match self.nested.as_ref().filter(|it| it.is_block).map(|it| (it.nesting, &it.block)) {
            None | Some((Nesting::Single, _)) => Value::Null,
            Some((Nesting::List | Nesting::Set, _)) => Value::List(Vec::new()),
            Some((Nesting::Map, _)) => Value::Map(BTreeMap::new()),
            Some((Nesting::Group, block)) => block.empty(),
        }
    }
}

impl Nesting {
    fn decode(number: i32) -> Option<Self> {
        let all = [Self::Single, Self::List, Self::Set, Self::Map, Self::Group];
        all.get(usize::try_from(number).ok()?.checked_sub(1)?).copied()
    }
}

impl Nested {
    fn whole_type(&self) -> Type {
        let object = self.block.object_type();
        match self.nesting {
            Nesting::Single | Nesting::Group => object,
            Nesting::List => Type::List(object.into()),
            Nesting::Set => Type::Set(object.into()),
            Nesting::Map => Type::Map(object.into()),
        }
    }

    /// Returns the objects in a value with this nesting.
    pub fn objects<'a>(&self, value: &'a Value) -> Vec<&'a Value> {
        match (self.nesting, value) {
            (Nesting::Single | Nesting::Group, Value::Map(_)) => vec![value],
            (Nesting::Map, _) => value.members().map(|(_, it)| it).collect(),
            _ => value.items().iter().collect(),
        }
    }

    /// Changes each object in a value with this nesting, whose type is `of`.
    pub fn map(&self, of: &Type, value: Value, mut change: impl FnMut(Value) -> Value) -> Value {
        match (self.nesting, value) {
            (Nesting::Single | Nesting::Group, object @ Value::Map(_)) => change(object),
            (_, Value::List(items)) => of.sequence(items.into_iter().map(change).collect()),
            (_, Value::Map(all)) => {
                Value::Map(all.into_iter().map(|(key, it)| (key, change(it))).collect())
            }
            (_, other) => other,
        }
    }
}

/// A position in a value, as its schema describes it.
#[derive(Clone, Copy, Default)]
pub struct Position<'a> {
    /// The attributes of the objects here or one level down, if the schema lists them.
    block: Option<&'a Block>,
    /// How the objects are nested here, unless this is one of them.
    nesting: Option<Nesting>,
    pub is_secret: bool,
}

impl<'a> Position<'a> {
    pub fn top(block: &'a Block) -> Self {
        Self { block: Some(block), ..Self::default() }
    }

    /// Returns the position of a member of a table. In a manifest, a table can stand for a list of
    /// one.
    pub fn member(self, key: &str) -> Self {
        if self.nesting == Some(Nesting::Map) {
            return self.item();
        }
        let attribute = self.block.and_then(|it| it.attributes.get(key));
        let nested = attribute.and_then(|it| it.nested.as_ref());
        Self {
            block: nested.map(|it| &it.block),
            nesting: nested.map(|it| it.nesting),
            is_secret: self.is_secret || attribute.is_some_and(Attribute::is_secret),
        }
    }

    /// Returns the position of an item of a list.
    pub fn item(self) -> Self {
        Self { nesting: None, ..self }
    }
}

#[cfg(test)]
pub mod testing {
    use super::*;

    /// Builds an attribute. `flags` has any of `required`, `optional`, `computed` and `sensitive`.
    pub fn attribute(of: Type, flags: &str) -> Attribute {
        Attribute {
            of,
            nested: None,
            description: String::new(),
            required: flags.contains("required"),
            optional: flags.contains("optional"),
            computed: flags.contains("computed"),
            sensitive: flags.contains("sensitive"),
            write_only: false,
            deprecated: false,
        }
    }

    pub fn block<const N: usize>(all: [(&str, Attribute); N]) -> Block {
        Block { attributes: all.map(|(name, it)| (name.to_owned(), it)).into(), ..Block::default() }
    }

    /// Builds a nested block, or with `flags` a nested attribute.
    pub fn nested(nesting: Nesting, most: u64, flags: Option<&str>, block: Block) -> Attribute {
        let nested = Nested { block, nesting, is_block: flags.is_none(), least: 0, most };
        let outer = attribute(nested.whole_type(), flags.unwrap_or("optional"));
        Attribute { nested: Some(nested), ..outer }
    }
}
