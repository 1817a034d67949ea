Facter.add(:wing) { setcode { Facter.value(:kernel) == 'Linux' ? 'east' : 'other' } }
