//! A program chooses its path by its flow label.

use ferroce_sim::Node;

use super::*;

/// The spine that carries the data of each of four QPs with this label.
fn spines(label: u32) -> Result<Vec<usize>> {
    let topology = Topology::leaf_spine(2, 4, 1, LINK, LINK).unwrap();
    let cluster = Cluster::new(&topology, &SwitchSpec::default(), &NicSpec::default(), 1).unwrap();
    let sent = || {
        cluster.with_network(|network| {
            [2, 3, 4, 5]
                .map(|spine| network.port_stats(network.port(Node::Switch(0), Node::Switch(spine)).unwrap()).packets)
        })
    };
    let write = |_| {
        let ((mut near, far), before) = (pair_with(&cluster, [0, 1], QpOptions::new().flow_label(label))?, sent());
        let target = far.pd.expose(8, Access::REMOTE_WRITE)?;
        near.qp.write(near.pd.alloc(8)?, target.remote(), 1)?;
        near.cq.wait(None)?.result()?;
        Ok((0..4).find(|&spine| sent()[spine] > before[spine]).expect("the WRITE took a spine"))
    };
    (0..4).map(write).collect()
}

#[test]
fn one_label_is_one_path_and_other_labels_are_others() -> Result<()> {
    let mut used = [false; 4];
    for label in 1..=16 {
        let spines = spines(label)?;
        assert_eq!(spines, [spines[0]; 4], "label {label}");
        used[spines[0]] = true;
    }
    assert_eq!(used, [true; 4]);
    Ok(())
}
