# Installs Harvester's agent on each desktop, from a kit on a share. Running it again changes nothing.
#
#   ansible-playbook -i INVENTORY desktops.yml -e @secrets.yml
#
# secrets.yml sets harvester_token; `ansible-vault encrypt` can protect it. To allow signed upgrades, set
# harvester_release_key too. Every run installs the kit's copy, so keep the kit as new as the latest release.
# In a teaching lab, set harvester_shared_desktop to true: a student's pause and rules then end with their login.
- name: Lend the lab's desktops to the pool
  hosts: desktops
  become: true
  vars:
    harvester_kit: /mnt/kit
    harvester_upgrades: "{{ ['--allow-upgrades', harvester_release_key] if harvester_release_key is defined else [] }}"
    harvester_sharing: "{{ ['--shared-desktop'] if harvester_shared_desktop | default(false) | bool else [] }}"
  tasks:
    - name: Install the sandbox
      ansible.builtin.package:
        name: [bubblewrap, slirp4netns]

    - name: Install the agent
      ansible.builtin.command:
        argv: "{{ [harvester_kit ~ '/bin/harvester', 'install', '-'] + harvester_upgrades + harvester_sharing }}"
        stdin: "{{ harvester_token }}" # On stdin, `ps` does not show it.
      no_log: true
      register: install
      changed_when: "'nothing was changed' not in install.stderr | default('')"
      failed_when: false

    - name: Say why that failed, which no_log has hidden
      ansible.builtin.fail:
        msg: "{{ install.stderr or install.msg }}"
      when: install.rc != 0
