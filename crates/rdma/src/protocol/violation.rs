//! The ways in which a peer can break the protocol.

/// Something that no correct peer sends. It fails the one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    ShortHello,
    UnknownVersion,
    NoCredits,
    BadTable,
    BadBuffer,
    TooManyBuffers,
    BadDataLength,
    CreditsExceeded,
    WindowShrank,
    BadIomapIndex,
    ReservedMessage,
    TooManyNotes,
    ResizeOutOfTurn,
    /// A receive completed without a message word.
    MissingMessage,
}
