//! Where UVM's requests enter. They carry no size, so each is read in the layout of the machine's driver.

use crate::abi::*;
use crate::entry::Params;
use crate::objects::Objects;

/// An error here fails the `ioctl` itself. The requests about managed memory pass and do nothing.
pub(crate) fn dispatch(objects: &mut Objects, request: u64, argument: Params) -> Result<(), Status> {
    let code = |result: Result<(), Status>| result.err().unwrap_or(status::OK);
    let branch = objects.machine.driver_branch();
    match request {
        uvm::REGISTER_ADDRESS_SPACE => {
            let UvmAddressSpace { uuid, client, handle, status, .. } = argument.get_unsized()?;
            *status = code(objects.get(*client, *handle).map(drop).and_then(|()| objects.register_card(*uuid)));
        }
        uvm::UNREGISTER_ADDRESS_SPACE => {
            let UvmCard { uuid, status } = argument.get_unsized()?;
            *status = code(objects.unregister_card(*uuid));
        }
        uvm::REGISTER_CHANNEL => {
            let UvmChannel { uuid, client, handle, status, .. } = argument.get_unsized()?;
            *status = code(objects.registered_card(*uuid).and_then(|_| register(objects, *client, *handle, true)));
        }
        uvm::UNREGISTER_CHANNEL => {
            let uuid_size = if branch < uvm::SHORTER_SINCE { 16 } else { 0 };
            let UvmChannelName { client, handle, status } = argument.skip(uuid_size).get_unsized()?;
            *status = code(register(objects, *client, *handle, false));
        }
        uvm::CREATE_RANGE => {
            let UvmRange { base, length, status } = argument.get_unsized()?;
            *status = code(objects.addresses.create_range(*base, *length));
        }
        uvm::MAP if branch < uvm::MORE_CARDS_SINCE => map(objects, argument.get_unsized::<UvmMap<32>>()?),
        uvm::MAP => map(objects, argument.get_unsized::<UvmMap<256>>()?),
        uvm::UNMAP => {
            let UvmUnmap { base, length, uuid, status } = argument.get_unsized()?;
            *status = code(objects.unmap(*uuid, *base, *length));
        }
        uvm::FREE if branch < uvm::SHORTER_SINCE => {
            let UvmRange { base, length, status } = argument.get_unsized()?;
            *status = code(objects.free_range(*base, Some(*length)));
        }
        uvm::FREE => {
            let UvmBase { base, status } = argument.get_unsized()?;
            *status = code(objects.free_range(*base, None));
        }
        _ => {}
    }
    Ok(())
}

fn register(objects: &mut Objects, client: Handle, handle: Handle, is_registered: bool) -> Result<(), Status> {
    let was = std::mem::replace(&mut objects.channel_mut(client, handle)?.is_registered, is_registered);
    if was == is_registered { Err(status::INVALID_ARGUMENT) } else { Ok(()) }
}

fn map<const CARDS: usize>(objects: &mut Objects, request: &mut UvmMap<CARDS>) {
    let UvmMap { base, length, offset, cards, tail } = request;
    let listed = usize::try_from(tail.card_count).ok().and_then(|count| cards.get(..count)).filter(|it| !it.is_empty());
    let map = |card: &UvmMapCard| objects.map(card.uuid, [*base, *length, *offset], tail);
    let result = listed.ok_or(status::INVALID_ARGUMENT).and_then(|cards| cards.iter().try_for_each(map));
    tail.status = result.err().unwrap_or(status::OK);
}
